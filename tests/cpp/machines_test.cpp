// Two machines use one folder. Each thing that one does is played at every call of the other.
#include <set>

#include "catalog/retention/pruner.hpp"
#include "catalog/state/codec.hpp"
#include "io/parallel_write.hpp"
#include "story.hpp"
#include "support.hpp"

namespace waypost {
namespace {

using namespace std::chrono_literals;
using MachineKind = SimulatedMachine::Kind;

// One machine, with the hooks that see its calls reach the server.
struct Node {
  Node(SimulatedNetwork& network, SimulatedDisk& disk, MachineKind kind)
      : wire(disk), fs(network.add_machine(wire, kind)) {}

  HookedFileSystem wire;
  std::unique_ptr<SimulatedMachine> fs;
};

// A run that keeps the last and the best, with a writer at home and a visitor away.
struct Cluster {
  explicit Cluster(MachineKind kind)
      : home(network, disk, kind), away(network, disk, kind), visitor(view_through(*away.fs)) {
    set_warning_handler([this](const std::string& message) { warnings += message + "\n"; });
    writer = open_on(home);
  }
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster() { set_warning_handler({}); }

  RunView view_through(FileSystem& fs) const {
    return RunView(std::make_shared<detail::Viewer>(Folder{fs, path}));
  }

  std::unique_ptr<Catalog> open_on(const Node& node) const {
    CatalogOptions options{"s{step}", "best", "latest"};
    options.rules = {Last(1), Best(1, "loss", Mode::Min)};
    return std::make_unique<Catalog>(*node.fs, path, options);
  }

  static void save_to(Catalog& catalog, std::int64_t step, const Metrics& metrics,
                      bool pin = false) {
    const auto transaction = catalog.begin({step, metrics, pin});
    transaction->write([&](Sink& sink) {
      Plan plan = plan_torch_file({state_of(0)}, encode(transaction->record()));
      stream(plan, sink, nullptr);
    });
    catalog.commit(*transaction);
    catalog.retirer().apply_retention();
  }
  void save(std::int64_t step, const Metrics& metrics = {}) const {
    save_to(*writer, step, metrics);
  }

  // Leaves step 1 as the best, and step 2 to go at the next save, with both machines' caches full.
  void begin() {
    save(1, {{"loss", 5}});
    const Folder folder{disk, path};
    for (const Node* node : {&home, &away}) {
      node->fs->browse(disk, path,
                       {folder.pins(), folder.additions(), folder.followers(), path / "s2"});
    }
    save(2);
  }

  std::set<std::int64_t> steps() {
    std::set<std::int64_t> found;
    for (const Checkpoint& each : view_through(disk).checkpoints()) {
      found.insert(each.step);
    }
    return found;
  }

  const Path path = "/" + random_id() + "/run";
  std::string warnings;
  SimulatedDisk disk;
  SimulatedNetwork network;
  Node home;
  Node away;
  RunView visitor;
  std::unique_ptr<Catalog> writer;
  std::optional<Hold> hold;
};

using Steps = std::set<std::int64_t>;
using Deed = std::function<void(Cluster&)>;

// Returns whether it was acknowledged.
bool succeeds(const Deed& deed, Cluster& cluster) {
  try {
    deed(cluster);
    return true;
  } catch (const Error&) {
    return false;
  }
}

struct Race {
  Node Cluster::*node;  // Where `outer` runs.
  Deed outer;
  Deed inner;
  bool stalls = false;  // Whether that machine shows no sign of life while `inner` runs.
};

// Plays the race once for each call of `outer`. `judge` is told which of the two succeeded.
void at_every_call(MachineKind kind, const Race& race,
                   const std::function<void(Cluster&, bool, bool)>& judge) {
  for (int at = 0, calls = 1; at < calls; ++at) {
    Cluster cluster(kind);
    cluster.begin();
    Node& node = cluster.*race.node;
    bool inner = false;
    std::string where;
    calls = 0;
    node.wire.hook = [&](const std::string& call, const Path& path) {
      if (calls++ == at) {
        where = call + " " + path.native();
        node.fs->stalled = race.stalls;
        inner = succeeds(race.inner, cluster);
        node.fs->stalled = false;
      }
    };
    const bool outer = succeeds(race.outer, cluster);
    node.wire.hook = {};
    SCOPED_TRACE(where + (race.stalls ? ", stalled" : ""));
    judge(cluster, outer, inner);
  }
}

const std::map<std::string, Deed>& ways_to_keep_step_2() {
  static const std::map<std::string, Deed> ways = {
      {"pin", [](Cluster& cluster) { cluster.visitor.pin(2); }},
      {"hold", [](Cluster& cluster) { cluster.hold = cluster.visitor.hold(2); }},
      {"report",
       [](Cluster& cluster) {  // A report on a retired checkpoint succeeds too, so this holds it.
         const Hold hold = cluster.visitor.hold(2);
         cluster.visitor.report(2, {{"loss", 1}});
       }},
  };
  return ways;
}

class TwoMachines : public testing::TestWithParam<MachineKind> {};

TEST_P(TwoMachines, WhatAVisitorWasPromisedSurvivesASaveAtAnyMoment) {
  const Deed save = [](Cluster& cluster) { cluster.save(3); };
  for (const auto& [name, keep] : ways_to_keep_step_2()) {
    SCOPED_TRACE(name);
    std::set<bool> outcomes;
    const auto judge = [&](Cluster& cluster, bool saved, bool kept) {
      EXPECT_TRUE(saved);
      cluster.save(4);
      EXPECT_TRUE(!kept || cluster.steps().contains(2));
      EXPECT_FALSE(cluster.steps().contains(3));
      outcomes.insert(kept);
    };
    for (const bool stalls : {false, true}) {
      at_every_call(GetParam(), {&Cluster::home, save, keep, stalls}, judge);
      at_every_call(GetParam(), {&Cluster::away, keep, save, stalls},
                    [&](Cluster& cluster, bool kept, bool saved) { judge(cluster, saved, kept); });
    }
    EXPECT_EQ(outcomes.size(), 2);
  }
}

TEST_P(TwoMachines, PruneBesideTheWriterKeepsWhatTheRulesWant) {
  const Deed save = [](Cluster& cluster) {
    cluster.view_through(*cluster.home.fs).report(2, {{"loss", 1}});
    cluster.save(3);
  };
  const Deed prune_away = [](Cluster& cluster) {
    Inventory inventory({*cluster.away.fs, cluster.path});
    prune(inventory, false);
  };
  const auto judge = [](Cluster& cluster, bool saved) {
    EXPECT_TRUE(cluster.steps().contains(2));
    EXPECT_EQ(cluster.steps().contains(3), saved);
    EXPECT_EQ(cluster.warnings.find("damaged"), std::string::npos) << cluster.warnings;
  };
  at_every_call(GetParam(), {&Cluster::home, save, prune_away, true},
                [&](Cluster& cluster, bool saved, bool /*pruned*/) { judge(cluster, saved); });
  at_every_call(GetParam(), {&Cluster::away, prune_away, save, true},
                [&](Cluster& cluster, bool /*pruned*/, bool saved) { judge(cluster, saved); });
}

TEST_P(TwoMachines, OfTwoThatOpenAtOnceOnlyOneWrites) {
  std::unique_ptr<Catalog> second;
  const Race race{&Cluster::home,
                  [](Cluster& cluster) {
                    cluster.writer.reset();
                    cluster.writer = cluster.open_on(cluster.home);
                  },
                  [&](Cluster& cluster) { second = cluster.open_on(cluster.away); }};
  at_every_call(GetParam(), race, [&](Cluster& /*cluster*/, bool first_opened, bool second_opened) {
    EXPECT_NE(first_opened, second_opened);
    second.reset();
  });
}

TEST_P(TwoMachines, NoTwoAppendToOneFile) {
  Cluster cluster(GetParam());
  std::map<std::uint64_t, std::set<const Node*>> writers;  // By inode.
  for (Node* node : {&cluster.home, &cluster.away}) {
    node->wire.hook = [&, node](const std::string& call, const Path& path) {
      if (call == "write") {
        writers[cluster.disk.stat(path, Links::Keep).value().inode].insert(node);
      }
    };
  }
  cluster.begin();
  for (int round = 0; round < 300; ++round) {  // So many that the visitor takes the journal over.
    cluster.visitor.report(2, {{"round", round}});
  }
  EXPECT_LT(cluster.disk.list(cluster.path / ".waypost/additions").size(), 100);
  cluster.save(3);
  cluster.visitor.report(2, {{"last", 1}});
  cluster.writer.reset();
  Cluster::save_to(*cluster.open_on(cluster.away), 4, {});
  Cluster::save_to(*cluster.open_on(cluster.home), 5, {});
  for (const auto& [inode, nodes] : writers) {
    EXPECT_EQ(nodes.size(), 1);
  }
  const auto history = cluster.view_through(cluster.disk).history();
  ASSERT_EQ(history.size(), 5);
  EXPECT_EQ(history[1].metrics, (Metrics{{"last", 1}, {"round", 299}}));
  EXPECT_EQ(cluster.warnings, "");
}

TEST_P(TwoMachines, AFollowerMissesNothingAndTheTrueBestStays) {
  Cluster cluster(GetParam());
  cluster.save(1);
  Follower follower = cluster.visitor.follow(Seconds(0));
  for (std::int64_t step = 2; step <= 6; ++step) {
    cluster.save(step);
    cluster.network.pass(10min);
    if (step % 2 == 0) {
      cluster.visitor.report(follower.next().value(), {{"loss", step == 4 ? 1 : 2}});
    }
  }
  cluster.save(7);
  EXPECT_EQ(cluster.steps(), (Steps{2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(cluster.view_through(*cluster.home.fs).best().value().step, 2);
}

INSTANTIATE_TEST_SUITE_P(Simulated, TwoMachines,
                         testing::Values(MachineKind::OwnLocks, MachineKind::SharedLocks),
                         [](const auto& each) {
                           return each.param == MachineKind::OwnLocks ? "OwnLocks" : "SharedLocks";
                         });

TEST(MachinesWithOwnLocks, AWriterThatWasTakenForDeadCommitsNothingBehindTheNextOnesBack) {
  std::unique_ptr<Catalog> second;
  const Race race{&Cluster::home,
                  [](Cluster& cluster) { Cluster::save_to(*cluster.writer, 3, {}, true); },
                  [&](Cluster& cluster) {
                    second = cluster.open_on(cluster.away);
                    Cluster::save_to(*second, 4, {}, true);
                    cluster.visitor.report(4, {{"late", 1}});
                  },
                  true};
  at_every_call(MachineKind::OwnLocks, race,
                [&](Cluster& cluster, bool first_saved, bool replaced) {
                  ASSERT_TRUE(replaced);
                  EXPECT_THROW(cluster.save(5), IoError);
                  Cluster::save_to(*second, 6, {});
                  second.reset();
                  std::set<std::uint64_t> commits;
                  for (const Checkpoint& each : cluster.view_through(cluster.disk).checkpoints()) {
                    EXPECT_TRUE(commits.insert(each.commit).second);
                    EXPECT_EQ(each.metrics.contains("late"), each.step == 4);
                  }
                  EXPECT_EQ(cluster.steps(), first_saved ? (Steps{1, 3, 4, 6}) : (Steps{1, 4, 6}));
                });
}

TEST(MachinesWithOwnLocks, AVisitorThatStalledDoesNotPutAnOldJournalBack) {
  Cluster cluster(MachineKind::OwnLocks);
  cluster.begin();
  cluster.away.wire.hook = [&](const std::string& call, const Path& path) {
    if (call == "rename" && path.filename() == "journal") {
      cluster.away.fs->stalled = true;
      cluster.view_through(*cluster.home.fs).report(2, {{"loss", 1}});
      cluster.save(3);
    }
  };
  const Folder folder{*cluster.away.fs, cluster.path};
  EXPECT_THROW(Journal(folder).repair(MetadataLock(folder)), Error);
  EXPECT_EQ(cluster.view_through(cluster.disk).best().value().step, 2);
}

TEST(MachinesWithOwnLocks, ASecondWriterIsRefusedByName) {
  Cluster cluster(MachineKind::OwnLocks);
  cluster.network.pass(24h);
  try {
    cluster.open_on(cluster.away);
    ADD_FAILURE();
  } catch (const BusyError& error) {
    EXPECT_MENTIONS(error.what(), compose("process {} on ", this_process().pid));
  }
  cluster.save(1, {{"loss", 1}});
  EXPECT_EQ(cluster.warnings, "");
}

TEST(MachinesWithSharedLocks, TheLockOfADeadMachineIsOutlasted) {
  Cluster cluster(MachineKind::SharedLocks);
  cluster.save(1, {{"loss", 1}});
  const Folder folder{cluster.disk, cluster.path};
  const std::string claim = cluster.disk.list(folder.claims()).at(0);
  std::string remote = claim;  // As if the writer ran on another machine, which renews it no more.
  remote.replace(remote.find(compose("{:08x}", this_boot())), 8, "0badf00d");
  cluster.disk.rename(folder.claims() / claim, folder.claims() / remote, Overwrite::No);
  EXPECT_THROW(cluster.open_on(cluster.away), BusyError);

  cluster.away.wire.hook = [&, tries = 0](const std::string& call, const Path& /*path*/) mutable {
    if (call == "lock" && ++tries == 360) {  // After 90 s, the server gives up on that machine.
      cluster.writer.reset();
    }
  };
  const auto next = cluster.open_on(cluster.away);
  EXPECT_MENTIONS(cluster.warnings, "shows no sign of life");
  EXPECT_FALSE(cluster.disk.stat(folder.claims() / remote, Links::Keep));
}

TEST(MachinesWithOwnLocks, TheHoldAndPlaceOfADeadVisitorLapse) {
  Cluster cluster(MachineKind::OwnLocks);
  cluster.begin();
  cluster.hold = cluster.visitor.hold(2);
  const Follower follower = cluster.visitor.follow(Seconds(0));
  cluster.away.fs->stalled = true;
  cluster.network.pass(100s);
  cluster.save(3);
  cluster.save(4);
  EXPECT_EQ(cluster.steps(), (Steps{1, 2, 3, 4}));
  cluster.network.pass(30s);
  cluster.save(5);
  EXPECT_EQ(cluster.steps(), (Steps{1, 5}));
}

TEST(MachinesWithOwnLocks, APinIsLostUnlessTheWriterGetsPastItsCaches) {
  for (const auto ignored :
       {&SimulatedMachine::ignores_revalidate, &SimulatedMachine::ignores_touch}) {
    Cluster cluster(MachineKind::OwnLocks);
    cluster.begin();
    if (ignored == &SimulatedMachine::ignores_touch) {  // Then there is a listing to cache.
      cluster.visitor.pin(1);
      cluster.writer->inventory().refresh();
    }
    cluster.visitor.pin(2);
    cluster.home.fs.get()->*ignored = true;
    cluster.save(3);
    EXPECT_EQ(cluster.steps(), (Steps{1, 3}));
  }
}

TEST(MachinesWithOwnLocks, AWriterThatCannotRefreshItsListingsKeepsMore) {
  Cluster cluster(MachineKind::OwnLocks);
  cluster.begin();
  cluster.visitor.pin(1);
  cluster.writer->inventory().refresh();
  cluster.visitor.pin(2);
  cluster.home.fs->refuses_touch = true;
  cluster.save(3);
  EXPECT_EQ(cluster.steps(), (Steps{1, 2, 3}));
  EXPECT_MENTIONS(cluster.warnings, "minutes longer than the rules say");
}

TEST(MachinesWithOwnLocks, AWriterThatOpenedOnAFullDiskIsNeverOneOfTwo) {
  enum class Second : std::uint8_t { ComesLater, IsThere, HasLeft };
  for (const Second when : {Second::ComesLater, Second::IsThere, Second::HasLeft}) {
    Cluster cluster(MachineKind::OwnLocks);
    cluster.begin();
    cluster.writer.reset();
    cluster.home.wire.hook = [](const std::string& call, const Path& path) {
      if (call == "create" && path.filename() != "locks") {
        throw IoError(ENOSPC, path, call);
      }
    };
    cluster.writer = cluster.open_on(cluster.home);
    cluster.home.wire.hook = {};
    if (when == Second::ComesLater) {
      cluster.save(3);
      EXPECT_THROW(cluster.open_on(cluster.away), BusyError);
      continue;
    }
    auto second = cluster.open_on(cluster.away);
    Cluster::save_to(*second, 4, {});
    if (when == Second::HasLeft) {
      second.reset();
    }
    EXPECT_THROW(cluster.save(5), IoError);
    EXPECT_THROW(cluster.save(6), IoError);
    EXPECT_EQ(cluster.steps(), (Steps{1, 4}));
  }
}

TEST(MachinesWithOwnLocks, ALookFindsTheSaveThatReplacedAllItHadListed) {
  Cluster cluster(MachineKind::OwnLocks);
  cluster.begin();
  cluster.save(3, {{"loss", 1}});
  EXPECT_EQ(cluster.visitor.latest().value().step, 3);
}

TEST(MachinesOnABucket, KeepMoreAndSaySoOnceButOnlyInCompany) {
  Cluster cluster(MachineKind::Bucket);
  cluster.begin();
  cluster.save(3);
  EXPECT_EQ(cluster.steps(), (Steps{1, 3}));
  EXPECT_EQ(cluster.warnings, "");

  cluster.hold = cluster.visitor.hold(1);
  EXPECT_MENTIONS(std::exchange(cluster.warnings, ""), "can hide a pin, hold or report");
  cluster.save(4);
  EXPECT_MENTIONS(std::exchange(cluster.warnings, ""), "minutes longer than the rules say");
  cluster.save(5);
  EXPECT_EQ(cluster.steps(), (Steps{1, 3, 4, 5}));
  EXPECT_EQ(cluster.warnings, "");
}

}  // namespace
}  // namespace waypost
