#include "explorer.hpp"

#include <cerrno>
#include <random>

namespace waypost {
namespace {

bool needs_space(const std::string& call) {
  return call == "create" || call == "write" || call == "allocate" || call == "mkdir" ||
         call == "symlink" || call == "rename" || call == "sync" || call == "syncdir";
}

void refuse_symlinks(const Setting& setting, const std::string& call, const Path& path) {
  if (setting.refuses_symlinks && call == "symlink") {
    throw IoError(EPERM, path, "could not link");
  }
}

}  // namespace

struct Explorer::Fault {
  enum class Kind : std::uint8_t {
    None,
    Error,      // EIO. A file's sync loses what it should have written.
    LostReply,  // The call takes effect, and then reports EIO, as on a network.
    FullDisk,   // ENOSPC, from this call to the end of the action.
    Signals,    // Every other read or write gets EINTR, and the rest are short.
  };

  Kind kind = Kind::None;
  std::size_t call = SIZE_MAX;
};

Explorer::Explorer(const Story& story, int seeds) : story_(story), seeds_(seeds) {
  const Take take = play({}, story.before, {});
  const Moment& end = take.moments.back();
  start_.emplace(
      Moment{end.disk.after_power_cut([](bool) { return Fate::Kept; }, 0), end.ledger, ""});
}

Explorer::Take Explorer::play(const Moment& start, const Script& script, const Fault& fault) const {
  SimulatedDisk disk(start.disk);
  Ledger ledger = start.ledger;
  HookedFileSystem fs(disk);
  Take take;
  std::string action;
  const Action* current = nullptr;
  std::string story = start.story;
  bool striking = false;
  bool interrupts = false;
  std::optional<std::uint64_t> version;

  const auto remember = [&](const std::string& call, const Path& path) {
    if (fault.call != SIZE_MAX && !ledger.failed) {
      return;  // So far this is the story without a fault.
    }
    if (std::exchange(version, disk.version()) == disk.version()) {
      ++take.moments.back().calls;
      take.moments.back().ledger = ledger;
    } else {
      const std::string name = without_scratch_id(path.filename());
      take.moments.push_back({disk, ledger, story + action + " at " + call + " " + name + ", "});
    }
  };
  fs.hook = [&](const std::string& call, const Path& path) {
    remember(call, path);
    if (take.calls.size() == fault.call) {
      striking = ledger.failed = true;
      story += action + " failed at " + call + " " + without_scratch_id(path.filename()) + ", ";
    }
    take.calls.push_back(call);
    if (striking && fault.kind == Fault::Kind::Error) {
      striking = false;
      if (call == "sync") {
        disk.lose_unsynced_writes(path);
      }
      throw IoError(EIO, path, call);
    }
    if (striking && fault.kind == Fault::Kind::FullDisk && needs_space(call)) {
      throw IoError(ENOSPC, path, call);
    }
    if (fault.kind == Fault::Kind::Signals && (call == "read" || call == "write")) {
      interrupts = !interrupts;
      if (interrupts) {
        throw IoError(EINTR, path, call);
      }
    }
    refuse_symlinks(story_.setting, call, path);
  };
  if (fault.kind == Fault::Kind::LostReply) {
    fs.after = [&](const std::string& call, const Path& path) {
      if (std::exchange(striking, false)) {
        throw IoError(EIO, path, call);
      }
    };
  }
  fs.most_bytes = fault.kind == Fault::Kind::Signals ? 211 : SIZE_MAX;
  if (sabotage) {
    sabotage(fs, disk, current);
  }

  Process process(fs, disk, story_.setting, ledger);
  for (const Action& each : script) {
    action = each.name;
    current = &each;
    const Ledger before = ledger;
    ledger.interrupted = true;
    try {
      each.run(process);
      if (!ledger.failed) {
        check_warnings(process, before);
      }
    } catch (const BrokenPromise& broken) {
      throw BrokenPromise(
          std::string(broken.what()).append("\n  in: ").append(story).append(action));
    } catch (const Error& error) {
      // Only the action with the fault may fail, and only with that fault.
      const auto* io = dynamic_cast<const IoError*>(&error);
      if (before.failed == ledger.failed || io == nullptr ||
          io->code() != (fault.kind == Fault::Kind::FullDisk ? ENOSPC : EIO)) {
        throw BrokenPromise(story + action + " then threw: " + error.what());
      }
    }
    process.browse();
    striking = false;
    ledger.interrupted = before.interrupted;
    version.reset();
    remember("its end", {});
    version.reset();
  }
  if (take.moments.empty()) {
    remember("the start", {});
  }
  fs.hook = fs.after = fs.gate = {};
  return take;
}

void Explorer::check(const SimulatedDisk& disk, const Moment& moment, const std::string& how) {
  ++counts.images;
  std::string state = disk.outline() + "\n  ledger: " + moment.ledger.outline();
  if (sound_.contains(state)) {
    return;
  }
  ++counts.disks;
  SimulatedDisk copy(disk);
  HookedFileSystem weak(copy);
  weak.hook = [&](const auto& call, const auto& path) {
    refuse_symlinks(story_.setting, call, path);
  };
  try {
    check_promises(story_.setting.refuses_symlinks ? static_cast<FileSystem&>(weak) : copy, copy,
                   story_.setting, moment.ledger);
  } catch (const BrokenPromise& broken) {
    throw BrokenPromise(std::string(broken.what()) + "\n  after: " + moment.story + how +
                        "\n  disk: " + state);
  }
  sound_.insert(std::move(state));
}

void Explorer::cut(const Moment& moment, int seeds) {
  counts.cuts += moment.calls;
  if (!checks) {
    return;
  }
  std::string state = moment.disk.outline_with_unsynced() + moment.ledger.outline();
  if (cut_before_.contains(state)) {
    return;
  }
  const auto cut_power = [&](const std::function<Fate(bool)>& decide, std::uint32_t seed,
                             const std::string& how) {
    check(moment.disk.after_power_cut(decide, seed), moment, "a power cut that " + how);
  };
  cut_power([](bool) { return Fate::Dropped; }, 0, "kept nothing unsynced");
  // Over all the moments, this lets each change overtake all before it.
  cut_power([](bool newest) { return newest ? Fate::Kept : Fate::Dropped; }, 0,
            "kept only the last change");
  check(moment.disk, moment, "a kill");
  for (int round = 0; round < seeds; ++round) {
    const auto seed = static_cast<std::uint32_t>(counts.cuts * 1000 + round);
    std::mt19937 random(seed);
    cut_power([&](bool) { return static_cast<Fate>(random() % 3); }, seed,
              "had seed " + std::to_string(seed));
  }
  cut_before_.insert(std::move(state));
}

void Explorer::cut_some(const std::vector<Moment>& moments, std::size_t stride, int seeds) {
  // The last is always among them, since by then the most is promised.
  for (std::size_t at = (moments.size() - 1) % stride; at < moments.size(); at += stride) {
    cut(moments[at], seeds);
  }
}

void Explorer::cut_every_call(std::size_t stride) {
  cut_some(play(start_.value(), story_.during, {}).moments, stride, seeds_);
}

void Explorer::cut_every_sequel(std::size_t stride) {
  if (story_.sequels.empty()) {
    return;
  }
  std::vector<Moment> kills = play(start_.value(), story_.during, {}).moments;
  for (std::size_t at = stride / 2; at < kills.size(); at += stride) {
    kills[at].story += "a kill, ";
    for (const Script& sequel : story_.sequels) {
      for (const Moment& moment : play(kills[at], sequel, {}).moments) {
        cut(moment, seeds_ / 4);
      }
    }
  }
}

void Explorer::fail_every_call(std::size_t stride, std::size_t cut_stride) {
  const std::vector<std::string> calls = play(start_.value(), story_.during, {}).calls;
  Script script = story_.during;
  script.push_back(act::save(story_.setting.kind == Setting::Kind::File ? 1 : 50));
  for (std::size_t call = stride / 2; call < calls.size(); call += stride) {
    for (const auto kind : {Fault::Kind::Error, Fault::Kind::LostReply, Fault::Kind::FullDisk}) {
      if (kind == Fault::Kind::Error || needs_space(calls[call])) {
        ++counts.failures;
        cut_some(play(start_.value(), script, {kind, call}).moments, cut_stride, seeds_ / 4);
      }
    }
  }
}

void Explorer::interrupt_every_transfer(std::size_t cut_stride) {
  const Take take = play(start_.value(), story_.during, {Fault::Kind::Signals});
  for (const std::string& call : take.calls) {
    counts.interruptions += call == "read" || call == "write" ? 1 : 0;
  }
  cut_some(take.moments, cut_stride, seeds_ / 4);
}

}  // namespace waypost
