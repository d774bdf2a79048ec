// The crash tests can fail: a product that leaves out a sync, or retires too early, is caught.
#include <cstdio>
#include <set>

#include "catalog/state/manifest.hpp"
#include "explorer.hpp"
#include "io/durable.hpp"
#include "support.hpp"

namespace waypost {
namespace {

// What a path is for, whichever checkpoint it belongs to.
std::string role_of(const Path& path) {
  std::string name = without_scratch_id(path.filename());
  std::erase_if(name, [](char each) { return each >= '0' && each <= '9'; });
  return name;
}

// Gives each sync a name, such as "save a group: demo 2", and drops it if `drops` says so. Syncs of
// one folder with no change to it in between share a name, since each stands in for the others.
Explorer::Sabotage naming_syncs(const Setting& setting,
                                const std::function<bool(const std::string&)>& drops) {
  const std::string what = setting.kind == Setting::Kind::File      ? " outside a run"
                           : setting.kind == Setting::Kind::Trainer ? " in place"
                           : setting.shape == Shape::Group          ? " a group"
                           : setting.shape == Shape::Directory      ? " a folder"
                                                                    : " a file";
  return [=](HookedFileSystem& fs, SimulatedDisk& disk, const Action* const& action) {
    using States = std::map<std::pair<const Action*, Path>, std::set<std::int64_t>>;
    // The last call by which each action changed the journal: "write" or "rename".
    const auto changes = std::make_shared<std::map<const Action*, std::string>>();
    fs.gate = [=, &action](const std::string& call, const Path& path) {
      if ((call == "write" || call == "rename") && path.filename() == "journal") {
        (*changes)[action] = call;
      }
    };
    fs.drops_sync = [=, &disk, &action, seen = States()](const Path& path) mutable {
      const std::string role = role_of(path);
      if (role == "mount-" || role == "runs") {  // Any action may be the first to come across them.
        return drops("above the folder: " + role);
      }
      // A resume moves the links by the same calls as opening does.
      const std::string doing = action->name == "resume" ? "open" : action->name;
      // The journal is the same for every shape, so its syncs are named by their purpose.
      const std::string& change = (*changes)[action];
      if (role == "journal" && change.empty()) {
        return drops(doing == "prune" ? "prune: journal as it was found"
                                      : "before an append: journal");
      }
      if (role == "journal" && (doing == "save" || doing == "remove" || doing == "prune")) {
        return drops("before retiring: journal");
      }
      if (role == ".waypost" && change == "rename") {
        return drops("after the journal is replaced: .waypost");
      }
      auto& states = seen[{action, path}];
      states.insert(disk.stat(path, Links::Resolve).value().modified_ns);
      // Each seal begins by opening the folder again.
      if (what == " in place" && role == ".waypost" && states.size() == 1 && doing == "save") {
        return drops("open: .waypost 1");
      }
      return drops(doing + (doing == "save" ? what : "") + ": " + role + " " +
                   std::to_string(states.size()));
    };
  };
}

// Each story has one explorer, which remembers the disks that it has found sound.
class Saboteur {
 public:
  Saboteur() {
    for (const Story& story : stories()) {
      if (story.setting.machines) {  // machines_test.cpp sabotages what is particular to those.
        continue;
      }
      Explorer& explorer = explorers_.try_emplace(&story, story, 0).first->second;
      explorer.checks = false;
      for (const Way way : {Way::Plainly, Way::AfterAKill}) {
        explorer.sabotage = naming_syncs(story.setting, [&](const std::string& name) {
          auto& places = syncs[name];
          if (places.empty() || places.back() != Place(&story, way)) {
            places.emplace_back(&story, way);
          }
          return false;
        });
        explore(explorer, way);
      }
      explorer.checks = true;
    }
  }

  bool is_missed(const std::string& sync) {
    for (const Way way : {Way::Plainly, Way::AfterAKill}) {
      for (const Place& place : syncs.at(sync)) {
        if (place.second == way && breaks_without(sync, place)) {
          return true;
        }
      }
    }
    return false;
  }

  enum class Way : std::uint8_t { Plainly, AfterAKill };
  using Place = std::pair<const Story*, Way>;
  std::map<std::string, std::vector<Place>> syncs;

 private:
  static void explore(Explorer& explorer, Way way) {
    way == Way::Plainly ? explorer.cut_every_call() : explorer.cut_every_sequel();
  }

  bool breaks_without(const std::string& sync, const Place& place) {
    Explorer& explorer = explorers_.at(place.first);
    explorer.sabotage =
        naming_syncs(place.first->setting, [&](const std::string& name) { return name == sync; });
    try {
      explore(explorer, place.second);
    } catch (const BrokenPromise&) {
      return true;
    }
    return false;
  }

  std::map<const Story*, Explorer> explorers_;
};

TEST(Sabotage, DroppingAnyOneSyncIsCaught) {
  Saboteur saboteur;
  // These are of files that are thrown away. They only ask whether syncs work here.
  EXPECT_EQ(saboteur.syncs.erase("open: .probe~ 1"), 1);
  EXPECT_EQ(saboteur.syncs.erase("open: .probe~ 2"), 1);
  EXPECT_EQ(saboteur.syncs.erase("open: member 1"), 1);
  for (const auto& [sync, places] : saboteur.syncs) {
    EXPECT_TRUE(saboteur.is_missed(sync)) << sync;
  }
  EXPECT_GE(saboteur.syncs.size(), 50);
  std::printf("%zu syncs dropped\n", saboteur.syncs.size());
}

const Story& story_named(const std::string& name) {
  const auto& all = stories();
  return all.at(static_cast<std::size_t>(
      std::find_if(all.begin(), all.end(), [&](const Story& each) { return each.name == name; }) -
      all.begin()));
}

// Takes away the first checkpoint just before the rename that commits the second, or just after.
Explorer::Sabotage retiring_early(const std::string& first, const std::string& second, bool after) {
  return [=](HookedFileSystem& fs, SimulatedDisk& disk, const Action* const& /*action*/) {
    (after ? fs.after : fs.gate) = [=, &disk](const std::string& call, const Path& path) {
      if (const std::string& text = path.native();
          call == "rename" && text.ends_with("/" + second)) {
        const Path old = text.substr(0, text.size() - second.size()) + first;
        const bool group = old.parent_path().filename() == "groups";
        const Folder folder{disk, old.parent_path().parent_path().parent_path()};
        disk.rename(old,
                    group ? retired_manifest_path(folder) : scratch_path(old, Scratch::Catalog),
                    Overwrite::No);
      }
    };
  };
}

TEST(Sabotage, RetiringBeforeTheCommitIsDurableIsCaught) {
  for (const auto& [name, first, second] :
       {std::tuple("KeepingOne_Files", "step-00000001.pt", "step-00000002.pt"),
        std::tuple("KeepingOne_Distributed", "step-1", "step-2"),
        std::tuple("KeepingOne_Trainer", "checkpoint-1", "checkpoint-2/.waypost-record"),
        std::tuple("KeepingOne_Groups", "s1", "s2"), std::tuple("RetiringAFolder", "s1", "s2")}) {
    for (const bool after : {false, true}) {
      Explorer explorer(story_named(name), 0);
      explorer.sabotage = retiring_early(first, second, after);
      try {
        explorer.cut_every_call();
        ADD_FAILURE() << name;
      } catch (const BrokenPromise& broken) {
        EXPECT_TRUE(std::string(broken.what()).starts_with("an acknowledged checkpoint"))
            << broken.what();
      }
    }
  }
}

}  // namespace
}  // namespace waypost
