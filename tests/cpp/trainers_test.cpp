// What the plug-ins for other trainers stand on: removals in order, and sealing in place.
#include <cerrno>
#include <filesystem>
#include <future>

#include "foreign/trainer_folder.hpp"
#include "io/durable.hpp"
#include "run/files.hpp"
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

TEST_F(Sealing, APowerCutAtAnyCallLeavesTheLastSealedSaveOrANewerOne) {
  const Path output = "/mount-sealing/output";
  SimulatedDisk disk;
  HookedFileSystem fs(disk);
  TrainerFolder folder(fs, output);
  write_as_the_trainer(fs, output, 1);
  folder.seal({1, {}, 1});

  int sealed = 1;
  std::uint32_t cuts = 0;
  std::uint64_t version = 0;
  const auto cut = [&] {
    const std::vector<std::function<Fate(bool)>> fates = {
        [](bool /*newest*/) { return Fate::Dropped; }, [](bool /*newest*/) { return Fate::Torn; },
        [](bool newest) { return newest ? Fate::Kept : Fate::Dropped; }};
    for (const auto& fate : fates) {
      SimulatedDisk after = disk.after_power_cut(fate, ++cuts);
      const Path found = newest_sound_trainer_checkpoint(after, output).value_or("none");
      EXPECT_GE(found.filename().native(), "checkpoint-" + std::to_string(sealed));
      EXPECT_TRUE(after.stat(found / ".waypost-record", Links::Keep)) << found;
    }
  };
  fs.after = [&](const std::string& /*call*/, const Path& /*path*/) {
    if (std::exchange(version, disk.version()) != disk.version()) {
      cut();
    }
  };
  for (int step = 2; step <= 3; ++step) {
    write_as_the_trainer(fs, output, step);
    folder.seal({step, {}, 1});
    sealed = step;
    cut();
  }
  EXPECT_GT(cuts, 100U);
  EXPECT_FALSE(disk.stat(output / "checkpoint-2", Links::Keep));
}

}  // namespace
}  // namespace waypost
