// What the plug-ins for other trainers stand on: removals in order, sealing and publishing.
#include <cerrno>
#include <filesystem>
#include <future>

#include "io/durable.hpp"
#include "run/files.hpp"
#include "run/save/trainer_saves.hpp"
#include "simulated_disk.hpp"
#include "support.hpp"

namespace waypost {
namespace {

class Removal : public FolderTest {
 protected:
  // Holds up the save of "new.pt" until the removal of "old.pt" has been asked for.
  void replace_old_with_new(const HookedFileSystem::Hook& at_commit) {
    save(counting(4), root_ / "old.pt");
    std::promise<void> asked;
    fs_.hook = [&, ready = asked.get_future().share()](const std::string& call, const Path& path) {
      if (call == "rename") {
        ready.wait();
        at_commit(call, path);
      }
    };
    save_file_async(fs_, counting(4), root_ / "new.pt", nullptr);
    remove_after_saves(fs_, root_ / "old.pt");
    asked.set_value();
    release_file_staging();
  }

  HookedFileSystem fs_;
};

TEST_F(Removal, WaitsForTheSavesBeforeIt) {
  replace_old_with_new([&](const std::string& /*call*/, const Path& /*path*/) {
    EXPECT_TRUE(std::filesystem::exists(root_ / "old.pt"));
  });
  finish_file_saves();
  EXPECT_EQ(names_in(root_), Names{"new.pt"});
}

TEST_F(Removal, IsCancelledByAFailedSaveAndTheNextOneIsNot) {
  replace_old_with_new(
      [](const std::string& call, const Path& path) { throw IoError(ENOSPC, path, call); });
  EXPECT_THROW(finish_file_saves(), IoError);
  EXPECT_EQ(names_in(root_), Names{"old.pt"});
  EXPECT_NE(take_warnings().find("old.pt' is kept"), std::string::npos);

  remove_after_saves(fs_, root_ / "old.pt");
  finish_file_saves();
  EXPECT_EQ(names_in(root_), Names{});
}

// As the Trainer does: in place, and with no sync.
void write_as_the_trainer(FileSystem& fs, const Path& output, int step) {
  const Path folder = output / ("checkpoint-" + std::to_string(step));
  const std::string number = std::to_string(step);
  const std::string state = R"({"global_step": )" + number +
                            R"(, "stateful_callbacks": {"SealCheckpoints": {"step": )" + number +
                            "}}}";
  fs.make_directory(folder);
  fs.make_directory(folder / "shards");
  for (const char* name : {"shards/model.distcp", "trainer_state.json"}) {
    fs.open(folder / name, OpenMode::Create)
        ->write_some(0, std::as_bytes(std::span(state)), Cache::Use);
  }
}

using Sealing = FolderTest;

// Calls `check` on what each kind of power cut would leave, after every call that changes the disk.
class PowerCuts {
 public:
  PowerCuts(SimulatedDisk& disk, HookedFileSystem& fs, std::function<void(SimulatedDisk&)> check)
      : disk_(disk), fs_(fs), check_(std::move(check)) {
    fs.after = [this](const std::string& /*call*/, const Path& /*path*/) {
      if (std::exchange(version_, disk_.version()) != disk_.version()) {
        cut();
      }
    };
  }
  PowerCuts(const PowerCuts&) = delete;
  PowerCuts& operator=(const PowerCuts&) = delete;
  ~PowerCuts() { fs_.after = nullptr; }

  void cut() {
    const std::vector<std::function<Fate(bool)>> fates = {
        [](bool /*newest*/) { return Fate::Dropped; }, [](bool /*newest*/) { return Fate::Torn; },
        [](bool /*newest*/) { return Fate::Kept; },
        [](bool newest) { return newest ? Fate::Kept : Fate::Dropped; }};
    for (const auto& fate : fates) {
      SimulatedDisk after = disk_.after_power_cut(fate, ++count_);
      check_(after);
    }
  }

  std::uint32_t count() const { return count_; }

 private:
  SimulatedDisk& disk_;
  HookedFileSystem& fs_;
  std::function<void(SimulatedDisk&)> check_;
  std::uint32_t count_ = 0;
  std::uint64_t version_ = 0;
};

TEST_F(Sealing, APowerCutAtAnyCallLeavesTheLastSealedSaveOrANewerOne) {
  const Path output = "/mount-sealing/output";
  SimulatedDisk disk;
  HookedFileSystem fs(disk);
  TrainerFolder folder(fs, output);
  write_as_the_trainer(fs, output, 1);
  folder.seal({1, {}, 1});

  int sealed = 1;
  PowerCuts cuts(disk, fs, [&](SimulatedDisk& after) {
    const Path found = newest_sound_trainer_checkpoint(after, output).value_or("none");
    EXPECT_GE(found.filename().native(), "checkpoint-" + std::to_string(sealed));
    EXPECT_TRUE(after.stat(found / ".waypost-record", Links::Keep)) << found;
  });
  for (int step = 2; step <= 3; ++step) {
    write_as_the_trainer(fs, output, step);
    folder.seal({step, {}, 1});
    sealed = step;
    cuts.cut();
  }
  EXPECT_GT(cuts.count(), 100U);
  EXPECT_FALSE(disk.stat(output / "checkpoint-2", Links::Keep));
}

// Takes a save up to `publish`, and returns the folder for that.
Path write_through(TrainerSaves& saves, FileSystem& fs, int step, bool blocking) {
  saves.begin(step, blocking);
  const Path parent = saves.scratch() / "only";
  make_directories(fs, parent);
  write_as_the_trainer(fs, parent, step);
  Path written = parent / ("checkpoint-" + std::to_string(step));
  saves.write(Dict{{"weight", counting(4)}}, written / "model.safetensors", nullptr);
  saves.write(counting(4), written / "optimizer.pt", nullptr);
  return written;
}

using Publishing = FolderTest;

TEST_F(Publishing, APowerCutAtAnyCallLeavesOnlyWholeFoldersEvenWhereOneIsReplaced) {
  const Path output = "/mount-publishing/output";
  SimulatedDisk disk;
  HookedFileSystem fs(disk);
  TrainerSaves saves(fs, output);
  const auto save = [&](int step) {
    saves.publish(write_through(saves, fs, step, false), {step, {}, 1});
    saves.wait();
  };
  save(1);

  int saved = 1;
  PowerCuts cuts(disk, fs, [&](SimulatedDisk& after) {
    const TrainerFolder recovered(after, output);
    const Path found = newest_sound_trainer_checkpoint(after, output).value_or("none");
    EXPECT_GE(found.filename().native(), "checkpoint-" + std::to_string(saved));
    for (const std::string& name : after.list(output)) {
      EXPECT_TRUE(name == ".waypost" || after.stat(output / name / ".waypost-record", Links::Keep))
          << name;
    }
  });
  for (const int step : {2, 2}) {
    save(step);
    saved = step;
    cuts.cut();
  }
  EXPECT_GT(cuts.count(), 100U);
  EXPECT_EQ(take_warnings(), "");
}

TEST_F(Publishing, NothingIsWrittenUntilEveryFileIsCopied) {
  TrainerSaves saves(real_file_system(), root_);
  const Path written = write_through(saves, real_file_system(), 1, false);
  EXPECT_EQ(names_in(written), (Names{"shards", "trainer_state.json"}));
  saves.publish(written, {1});
  saves.wait();
  EXPECT_EQ(newest_sound_trainer_checkpoint(real_file_system(), root_), root_ / "checkpoint-1");
}

TEST_F(Publishing, AFailedReplacementPutsTheOldFolderBack) {
  HookedFileSystem fs;
  TrainerSaves saves(fs, root_);
  saves.publish(write_through(saves, fs, 1, true), {1});
  const auto before = fs.stat(root_ / "checkpoint-1", Links::Keep).value();
  fs.hook = [](const std::string& call, const Path& path) {
    if (call == "write" && path.filename() == ".waypost-record") {
      throw IoError(ENOSPC, path, call);
    }
  };
  EXPECT_THROW(saves.publish(write_through(saves, fs, 1, true), {1}), IoError);
  EXPECT_TRUE(fs.stat(root_ / "checkpoint-1", Links::Keep).value().is_same_file(before));
}

}  // namespace
}  // namespace waypost
