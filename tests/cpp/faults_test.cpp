// A run on a real folder, with the errors that failing disks and weak file systems give.
#include <atomic>
#include <future>
#include <thread>

#include "foreign/trainer_folder.hpp"
#include "io/descriptor.hpp"
#include "io/durable.hpp"
#include "run/distributed/rank.hpp"
#include "run/engine.hpp"
#include "run/files.hpp"
#include "support.hpp"

namespace waypost {
namespace {

using namespace std::chrono_literals;

class Faults : public FolderTest {
 protected:
  void open_run(const Path& path, const RunOptions& options) {
    engine_ = Engine::open(fs_, path, options);
  }

  Pending<Checkpoint> save_step(std::int64_t step, double loss = 1) {
    return engine_->save(step, {{"loss", loss}},
                         {Dict{{"weights", counting(1000, static_cast<float>(step))}}}, nullptr,
                         false, false);
  }

  // The step whose weights a resume gives.
  float resumed() {
    float first = -1;
    engine_->resume(Which::Latest, [&](Reader& reader) {
      const auto weights = floats(std::move(reader).load().at("weights"));
      first = weights[0];
      EXPECT_TRUE(weights == floats(counting(1000, first)));
    });
    return first;
  }

  void refuse(const std::string& refused, int code) {
    fs_.hook = [=](const std::string& call, const Path& path) {
      if (call == refused) {
        throw IoError(code, path, call);
      }
    };
  }

  HookedFileSystem fs_;
  std::shared_ptr<Engine> engine_;
};

TEST_F(Faults, ARefusedSaveThrowsAndMovesNothing) {
  open_run(root_, {{Last(1)}});
  save_step(1).wait();
  for (const char* call : {"create", "write", "sync", "rename", "syncdir"}) {
    for (const int code : {EACCES, EROFS, EDQUOT}) {
      refuse(call, code);
      try {
        save_step(2).wait();
        ADD_FAILURE() << call;
      } catch (const IoError& error) {
        EXPECT_EQ(error.code(), code);
        EXPECT_EQ(error.path(), root_ / "step-00000002.pt");
      }
      EXPECT_EQ(names_in(root_), (Names{"latest.pt", "step-00000001.pt"})) << call;
      EXPECT_EQ(std::filesystem::read_symlink(root_ / "latest.pt"), "step-00000001.pt");
    }
  }
}

TEST_F(Faults, ABackgroundFailureIsThrownByTheNextSaveWaitOrClose) {
  const std::map<std::string, std::function<void()>> calls = {
      {"save", [&] { save_step(3); }}, {"wait", [&] { engine_->wait({}); }}, {"close", [&] {
                                                                                engine_->close({});
                                                                              }}};
  for (const auto& [name, call] : calls) {
    fs_.hook = {};
    open_run(root_ / name, {{Last(1)}});
    save_step(1).wait();
    refuse("write", EIO);
    const auto failing = save_step(2);
    while (!failing.done()) {
      std::this_thread::sleep_for(1ms);
    }
    const std::string message = message_of<IoError>(call);
    EXPECT_MENTIONS(message, "step 2 was not saved");
    EXPECT_MENTIONS(message, std::generic_category().message(EIO));
    EXPECT_EQ(names_in(root_ / name), (Names{"latest.pt", "step-00000001.pt"}));
    EXPECT_TRUE(verify(root_ / name / "latest.pt").ok());
  }
}

TEST_F(Faults, AStalledWriterHoldsUpTheCallerAtTheBoundAndIsNamedByATimeout) {
  RunOptions options;
  options.max_staging_bytes = 10'000;  // Room for one.
  open_run(root_, options);
  std::promise<void> release;
  const auto released = release.get_future().share();
  fs_.gate = [released](const std::string& call, const Path& /*path*/) {
    if (call == "write") {
      released.wait();
    }
  };
  save_step(1);
  EXPECT_MENTIONS(message_of<TimeoutError>([&] { engine_->wait(Seconds(0.01)); }), "step 1");
  EXPECT_MENTIONS(message_of<TimeoutError>([&] { engine_->close(Seconds(0.01)); }), "step 1");
  auto second = std::async(std::launch::async, [&] { save_step(2); });
  EXPECT_EQ(second.wait_for(50ms), std::future_status::timeout);
  release.set_value();
  second.get();
  engine_->wait({});
  EXPECT_EQ(resumed(), 2);
}

TEST_F(Faults, SavesAgainstASlowWriterUseNoMoreBuffersThreadsOrDescriptorsAsTheyGoOn) {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  RunOptions options{{Last(1)}};
  options.max_staging_bytes = 1 << 20;  // Room for two.
  open_run(root_, options);
  save_step(0).wait();
  const auto threads = count("/proc/self/task");
  const auto descriptors = count("/proc/self/fd");
  std::atomic<int> written = 0;
  fs_.drops_sync = [](const Path& /*path*/) { return true; };  // The sleep stands in for them.
  fs_.gate = [&](const std::string& call, const Path& path) {
    if (call == "create" && path.filename().native().starts_with(".step-")) {
      std::this_thread::sleep_for(1ms);
      ++written;
    }
  };
  const Tensor weights = counting(100'000);
  for (int step = 1; step <= 200; ++step) {
    engine_->save(step, {}, {Dict{{"weights", weights}}}, nullptr, false, false);
    ASSERT_LE(step - written, 2);
    ASSERT_LE(count("/proc/self/task"), threads + 20);
    ASSERT_LE(count("/proc/self/fd"), descriptors + 10);
  }
  engine_->close({});
  EXPECT_EQ(names_in(root_), (Names{"latest.pt", "step-00000200.pt"}));
}

TEST_F(Faults, WithoutSymlinksBestAndLatestStillResolve) {
  for (const int code : {ENOSYS, EPERM, EOPNOTSUPP, EIO}) {
    const Path path = root_ / std::to_string(code);
    refuse("symlink", code);
    open_run(path, {{Last(1), Best(1, "loss", Mode::Min)}});
    for (const auto& [step, loss] : {std::pair(1, 0.5), {2, 0.1}, {3, 0.7}}) {
      save_step(step, loss).wait();
    }
    EXPECT_EQ(open(path).best().value().step, 2);
    EXPECT_EQ(open(path).latest().value().step, 3);
    EXPECT_EQ(contents(path / "best.pt"), contents(path / "step-00000002.pt"));
    EXPECT_EQ(resumed(), 3);
  }
  EXPECT_EQ(take_warnings(), "");
}

TEST_F(Faults, ALinkThatCannotBeMadeIsLeftOutAndRetiringGoesOn) {
  open_run(root_, {{Last(1), Best(1, "loss", Mode::Min)}});
  save_step(1, 0.5).wait();
  refuse("symlink", EDQUOT);
  save_step(2, 0.1).wait();
  EXPECT_MENTIONS(take_warnings(), "latest.pt' is left out");
  EXPECT_EQ(names_in(root_), Names{"step-00000002.pt"});
  fs_.hook = {};
  save_step(3, 0.7).wait();
  EXPECT_EQ(names_in(root_),
            (Names{"best.pt", "latest.pt", "step-00000002.pt", "step-00000003.pt"}));
}

TEST_F(Faults, WithoutLocksItWarnsOnceAndWorks) {
  for (const int code : {ENOSYS, ENOLCK, 524, 0}) {
    const Path path = root_ / std::to_string(code);
    fs_.fakes_locks = code == 0;
    refuse(code == 0 ? "" : "lock", code);
    open_run(path, {{Last(1)}});
    EXPECT_MENTIONS(take_warnings(), "locks do not work");
    save_step(1).wait();
    engine_->view().pin(1);
    save_step(2).wait();
    save_step(3).wait();
    EXPECT_EQ(names_in(path), (Names{"latest.pt", "step-00000001.pt", "step-00000003.pt"}));
    EXPECT_EQ(take_warnings(), "");
  }
}

TEST_F(Faults, AFolderWhoseRenamesAreRefusedIsRefusedWithTheReason) {
  for (const int code : {ENOSYS, EPERM, EOPNOTSUPP, EXDEV}) {
    refuse("rename", code);
    EXPECT_MENTIONS(message_of<IoError>([&] { open_run(root_, {}); }), "cannot sync and rename");
    EXPECT_EQ(names_in(root_), Names{});
  }
}

TEST_F(Faults, AFolderThatLacksWhatASaveNeedsIsRefusedBeforeItIsClaimed) {
  struct Lack {
    std::string call;
    int allowed_before;
    int code;
    std::string said;
  };
  for (const Lack& lack :
       {Lack{"write", 0, EINVAL, "out of order"},  // Mountpoint for S3.
        Lack{"write", 0, ESPIPE, "out of order"},  // rclone with no cache.
        Lack{"sync", 0, EINVAL, "cannot sync"},
        Lack{"rename", 1, EPERM, "cannot replace"},  // A plain SFTP server.
        Lack{"write", 2, EOPNOTSUPP, "cannot append"}, Lack{"remove", 0, EPERM, "cannot remove"}}) {
    fs_.hook = [&, calls = 0](const std::string& call, const Path& path) mutable {
      if (call == lack.call && calls++ >= lack.allowed_before) {
        throw IoError(lack.code, path, call);
      }
    };
    const std::string message = message_of<IoError>([&] { open_run(root_, {}); });
    fs_.hook = {};
    EXPECT_MENTIONS(message, lack.said);
    EXPECT_MENTIONS(message, "name this one as its mirror");
    EXPECT_EQ(std::filesystem::is_empty(root_), lack.call != "remove") << lack.said;
  }
}

TEST_F(Faults, AFolderThatGivesBackOtherBytesIsRefused) {
  fs_.after = [](const std::string& call, const Path& path) {
    if (call == "sync") {
      overwrite(path, std::string(contents(path).size(), '\0'));
    }
  };
  EXPECT_MENTIONS(message_of<IoError>([&] { open_run(root_, {}); }), "cannot read back");
}

// gcsfuse does this on a bucket with a flat namespace.
TEST_F(Faults, WhereFoldersCannotBeRenamedOnlyThoseWhoNeedThatAreRefused) {
  fs_.moves = [](const Path& from, const Path& to) {
    if (std::filesystem::is_directory(from) && !std::filesystem::is_empty(from)) {
      throw IoError(EMFILE, to, "rename");
    }
    std::filesystem::rename(from, to);
  };
  open_run(root_ / "run", {{Last(1)}});
  save_step(1).wait();
  save_step(2).wait();
  EXPECT_MENTIONS(message_of<IoError>([&] { Rank(*engine_, {}).invite(); }),
                  "cannot rename a folder");
  EXPECT_EQ(names_in(root_ / "run"), (Names{"latest.pt", "step-00000002.pt"}));
  EXPECT_NO_THROW(TrainerFolder(fs_, root_ / "trainer", false));
  const auto message = message_of<IoError>([&] { TrainerFolder(fs_, root_ / "trainer", true); });
  EXPECT_MENTIONS(message, "cannot rename a folder");
  EXPECT_MENTIONS(message, "hierarchical namespace");
  EXPECT_MENTIONS(message, "copy the checkpoints from there");
  EXPECT_EQ(names_in(root_ / "trainer"), Names{});
}

TEST_F(Faults, OnAFullDiskARunOpensWithAWarningAndResumes) {
  for (const char* call : {"allocate", "write"}) {
    fs_.hook = {};
    open_run(root_ / call, {});
    save_step(1).wait();
    engine_->close({});
    refuse(call, EDQUOT);
    open_run(root_ / call, {});
    EXPECT_MENTIONS(take_warnings(), "can be resumed from, but saves will fail");
    EXPECT_EQ(resumed(), 1);
    EXPECT_EQ(names_in(root_ / call), (Names{"latest.pt", "step-00000001.pt"}));
  }
}

TEST_F(Faults, AProbeThatAnotherWriterSweepsAwayIsMadeAgain) {
  int syncs = 0;
  fs_.after = [&](const std::string& call, const Path& path) {
    if (call == "sync" && path.filename().native().starts_with(".probe") && ++syncs == 1) {
      std::filesystem::remove(path);
    }
  };
  open_run(root_, {});
  fs_.after = {};
  EXPECT_GT(syncs, 1);
  EXPECT_EQ(take_warnings(), "");
}

TEST_F(Faults, AStaleHandleInAnyCallOfAResumeIsNeverTakenForDamage) {
  open_run(root_, {{Last(2)}});
  save_step(1).wait();
  save_step(2).wait();
  int calls = 0;
  for (int stale = 0; stale <= calls; ++stale) {
    engine_->close({});
    open_run(root_, {{Last(2)}});
    calls = 0;
    fs_.hook = [&](const std::string& call, const Path& path) {
      if (calls++ == stale) {
        throw IoError(ESTALE, path, call);
      }
    };
    try {
      EXPECT_EQ(resumed(), 2) << stale;
    } catch (const IoError& error) {
      EXPECT_EQ(error.code(), ESTALE);
    }
    fs_.hook = {};
    EXPECT_EQ(resumed(), 2) << stale;
    EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "damage", take_warnings());
  }
  EXPECT_GT(calls, 10);
}

TEST_F(Faults, AStaleNameIsLookedUpAgainButNotForEver) {
  int calls = 0;
  const auto stale_for = [&](int times) {
    calls = 0;
    return retrying_by_path([&] {
      errno = ESTALE;
      return ++calls > times ? 0 : -1;
    });
  };
  EXPECT_EQ(stale_for(2), 0);
  EXPECT_EQ(calls, 3);
  EXPECT_EQ(stale_for(1000), -1);
  EXPECT_EQ(errno, ESTALE);

  overwrite(root_ / "small", "old");
  fs_.hook = [&](const std::string& call, const Path& path) {
    if (call == "read" && contents(path) == "old") {  // Another machine replaces it just now.
      overwrite(path, "newer");
      throw IoError(ESTALE, path, call);
    }
  };
  EXPECT_EQ(read_file(fs_, root_ / "small"), "newer");
}

TEST_F(Faults, ACheckpointThatAnotherMachineRetiresDuringAScanIsPassedOver) {
  open_run(root_, {});
  save_step(1).wait();
  save_step(2).wait();
  fs_.hook = [](const std::string& call, const Path& path) {
    if (call == "read" && path.filename() == "step-00000001.pt") {
      std::filesystem::remove(path);
      throw IoError(ESTALE, path, call);
    }
  };
  Inventory inventory(Folder{fs_, root_});
  inventory.rescan();
  ASSERT_EQ(inventory.entries().size(), 1);
  EXPECT_EQ(inventory.entries().front().name, "step-00000002.pt");
}

TEST_F(Faults, ARenameThatIsACopyAndStopsHalfwayIsNeverLoaded) {
  for (const std::size_t tenths : {0U, 1U, 5U, 9U}) {
    const Path path = root_ / std::to_string(tenths);
    open_run(path, {{Last(1)}});
    save_step(1).wait();
    fs_.moves = [&](const Path& from, const Path& to) {
      const std::string bytes = contents(from);
      overwrite(to, bytes.substr(0, bytes.size() * tenths / 10));
      throw IoError(EIO, to, "the copy stopped");
    };
    EXPECT_THROW(save_step(2).wait(), IoError);
    fs_.moves = {};
    open_run(path, {{Last(1)}});
    EXPECT_EQ(open(path).checkpoints().size(), 1);
    EXPECT_THROW(load(path / "step-00000002.pt"), DamagedError);
    EXPECT_EQ(resumed(), 1);
    EXPECT_MENTIONS(take_warnings(), "step-00000002.pt");
  }
}

TEST_F(Faults, ABusyFileLeavesTheSaveAcknowledgedAndGoesLater) {
  for (const int code : {EBUSY, ENOTEMPTY}) {
    const Path path = root_ / std::to_string(code);
    open_run(path, {{Last(1)}});
    save_step(1).wait();
    refuse("remove", code);
    EXPECT_EQ(save_step(2).wait().step, 2);
    EXPECT_MENTIONS(take_warnings(), std::generic_category().message(code));
    EXPECT_EQ(open(path).checkpoints().size(), 1);
    EXPECT_EQ(names_in(path).size(), 3);
    fs_.hook = {};
    save_step(3).wait();
    EXPECT_EQ(names_in(path), (Names{"latest.pt", "step-00000003.pt"}));
  }
}

TEST_F(Faults, AHoleThatAFailedSyncLeftInTheJournalHidesNoLaterLine) {
  open_run(root_, {});
  save_step(1).wait();
  const Path journal = root_ / ".waypost" / "journal";
  const std::size_t hole_start = contents(journal).size();
  open(root_).report(1, {{"late", 7}});
  // The reporter saw the lost line whole, and so wrote no line end before its own.
  overwrite(journal, contents(journal).insert(hole_start, 300, '\0'));
  EXPECT_EQ(open(root_).latest().value().metrics.at("late"), 7);
}

TEST_F(Faults, AnyNameSurvivesShortAndInterruptedCalls) {
  fs_.most_bytes = 97;
  fs_.hook = [calls = 0](const std::string& call, const Path& path) mutable {
    if ((call == "read" || call == "write") && ++calls % 2 == 0) {
      throw IoError(EINTR, path, call);
    }
  };
  for (const std::string name : {"模型", "🚀", "caf\xe9\xff"}) {
    RunOptions options{{Last(1)}};
    options.filename = name + "-{step}.pt";
    for (const int step : {1, 2}) {
      open_run(root_ / name, options);
      save_step(step).wait();
      EXPECT_EQ(resumed(), step);
    }
    EXPECT_EQ(open(root_ / name).history().at(0).path, root_ / name / (name + "-1.pt"));
    EXPECT_EQ(open(root_ / name).latest().value().path, root_ / name / (name + "-2.pt"));
    save_file(fs_, counting(1000), root_ / (name + ".pt"), nullptr);
    EXPECT_TRUE(floats(load(root_ / (name + ".pt"))) == floats(counting(1000)));
  }
  EXPECT_EQ(take_warnings(), "");
}

}  // namespace
}  // namespace waypost
