// Four ranks as threads, each with a file system of its own that can fail.
#include <array>
#include <cerrno>
#include <future>

#include "format/pickle/python_values.hpp"
#include "io/threads.hpp"
#include "run/distributed/rank.hpp"
#include "support.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

class RanksTest : public FolderTest {
 protected:
  static constexpr std::size_t kRanks = 4;
  static constexpr std::int64_t kRow = 1000;

  RanksTest() { start_job(Last(1)); }

  void start_job(const KeepRule& rule) {
    ranks_.clear();
    engines_ = {};
    RunOptions options;
    options.filename = "step-{step}";
    options.keep = {rule};
    for (std::size_t rank = 0; rank < kRanks; ++rank) {
      const Team team{static_cast<std::int64_t>(rank), kRanks, Seconds(3)};
      engines_.at(rank) = Engine::open(disks_.at(rank), root_, options, rank == 0);
      ranks_.emplace_back(*engines_.at(rank), team);
      disks_.at(rank).most_bytes = 2048;  // So that a write can fail halfway.
    }
    const std::string invitation = ranks_[0].invite();
    for (Rank& rank : ranks_) {
      rank.join(invitation);
    }
  }

  // Saves the rank's part of one tensor. Returns its error, which is empty for a success.
  std::string save_rank(const std::string& ticket, std::int64_t step, std::size_t rank) {
    const std::int64_t offset = kRow * static_cast<std::int64_t>(rank);
    const Value item = Tuple{{"w", Tuple{{"w"}}, counting(kRow, static_cast<float>(step + offset)),
                              shape_value({kRow * std::int64_t{kRanks}}), shape_value({offset})}};
    const Value outline = Dict{{"w", std::string("\0w", 2)}};
    try {
      ranks_.at(rank).save(ticket, {List{{item}}, outline, "{}"}, nullptr, !in_background_).wait();
      return std::string();
    } catch (const Error& error) {
      return std::string(error.what());
    }
  }

  std::vector<std::string> save(const std::string& ticket, std::int64_t step) {
    std::vector<std::future<std::string>> outcomes;
    outcomes.reserve(kRanks);
    for (std::size_t rank = 0; rank < kRanks; ++rank) {
      outcomes.push_back(std::async(std::launch::async, [this, &ticket, step, rank] {
        return save_rank(ticket, step, rank);
      }));
    }
    std::vector<std::string> errors;
    errors.reserve(kRanks);
    for (auto& outcome : outcomes) {
      errors.push_back(outcome.get());
    }
    return errors;
  }

  std::string begin(std::int64_t step) { return ranks_[0].begin(step, {}, false); }

  // Leaves steps 1 and 2 to a new job, which must verify step 2 before it can retire step 1.
  void restart_with_two_kept() {
    start_job(Last(2));
    for (const std::int64_t step : {1, 2}) {
      ASSERT_EQ(save(begin(step), step), Names(kRanks));
    }
    start_job(Last(2));
  }

  static bool is_verifying(const std::string& call, const Path& path) {
    return call == "read" && path.parent_path().filename() == "step-2" &&
           path.filename() == dcp_member_name(1);
  }

  // Fails each write, sync and rename of one rank in turn.
  void fail_each_change_of(std::size_t failing) {
    ASSERT_EQ(save(begin(0), 0), Names(kRanks));
    std::int64_t acknowledged = 0;
    std::size_t failed_saves = 0;
    for (std::int64_t step = 1;; ++step) {
      const std::string ticket = begin(step);
      std::int64_t calls = 0;
      disks_.at(failing).hook = [&](const std::string& call, const Path& path) {
        const bool changes = call == "write" || call == "rename" || call.starts_with("sync");
        if (changes && path.filename() != "verdicts" && ++calls == step) {
          throw IoError(EIO, path, "could not " + call);
        }
      };
      const Names errors = save(ticket, step);
      disks_.at(failing).hook = nullptr;
      for (std::size_t rank = 0; rank < kRanks; ++rank) {
        EXPECT_EQ(errors[rank].empty(), errors[0].empty()) << step << ": " << errors[rank];
        if (rank != failing && !errors[rank].empty()) {
          EXPECT_NE(errors[rank].find(compose("rank {}", failing)), std::string::npos)
              << errors[rank];
        }
      }
      acknowledged = errors[0].empty() ? step : acknowledged;
      failed_saves += errors[0].empty() ? 0U : 1U;
      const Checkpoint latest = open(root_).latest().value_or(Checkpoint());
      ASSERT_EQ(latest.step, acknowledged);
      ASSERT_EQ(floats(load(latest.path).at("w")),
                floats(counting(kRow * std::int64_t{kRanks}, static_cast<float>(acknowledged))));
      if (calls < step) {
        break;
      }
    }
    EXPECT_GE(failed_saves, 5U);
    take_warnings();
  }

  std::array<HookedFileSystem, kRanks> disks_;
  std::array<std::shared_ptr<Engine>, kRanks> engines_;
  std::vector<Rank> ranks_;
  bool in_background_ = false;
};

TEST_F(RanksTest, NoRankAcknowledgesWhatAnotherFailedToWrite) { fail_each_change_of(2); }

TEST_F(RanksTest, NoRankAcknowledgesWhatRankZeroFailedToCommit) { fail_each_change_of(0); }

TEST_F(RanksTest, ARankThatFailsAfterRankZeroHasGivenUpLeavesNothingBehind) {
  const std::string ticket = begin(1);
  const Path scratch = root_ / Ticket::parse(ticket).scratch;
  for (const std::size_t rank : {0U, 3U}) {
    bool occupied = true;  // By another rank's file, when this one first tries to remove it.
    disks_.at(rank).hook = [&](const std::string& call, const Path& path) {
      if (call == "write" && path.filename() == dcp_member_name(static_cast<std::int64_t>(rank))) {
        throw IoError(EIO, path, "could not write");
      }
      if (call == "remove" && path == scratch && std::exchange(occupied, false)) {
        throw IoError(ENOTEMPTY, path, "could not remove");
      }
    };
    EXPECT_NE(save_rank(ticket, 1, rank), "");
    disks_.at(rank).hook = nullptr;
    EXPECT_EQ(std::filesystem::exists(scratch), rank == 0);
  }
}

TEST_F(RanksTest, ACommitIsAnnouncedBeforeAnythingIsVerifiedOrRetired) {
  restart_with_two_kept();
  const std::string ticket = begin(3);
  bool announced = false;
  bool verified = false;
  disks_[0].hook = [&](const std::string& call, const Path& path) {
    if (call == "write" && path.filename() == "verdicts") {
      announced = true;
      EXPECT_FALSE(verified);
      EXPECT_TRUE(std::filesystem::exists(root_ / "step-1"));
      EXPECT_EQ(std::filesystem::read_symlink(root_ / "latest"), "step-3");
    }
    verified = verified || is_verifying(call, path);
  };
  EXPECT_EQ(save(ticket, 3), Names(kRanks));
  disks_[0].hook = nullptr;
  EXPECT_TRUE(announced && verified);
  EXPECT_FALSE(std::filesystem::exists(root_ / "step-1"));
}

TEST_F(RanksTest, AStoppingJobPutsOffVerifyingButNotForEver) {
  restart_with_two_kept();
  for (const std::int64_t step : {3, 4, 5}) {
    EXPECT_TRUE(std::filesystem::exists(root_ / "step-1")) << step;
    ranks_[0].stop();
    ASSERT_EQ(save(begin(step), step), Names(kRanks));
    EXPECT_EQ(std::filesystem::read_symlink(root_ / "latest"), compose("step-{}", step));
    start_job(Last(2));
  }
  EXPECT_EQ(open(root_).checkpoints().size(), 2U);
}

TEST_F(RanksTest, AStopCutsShortTheVerifyingThatTheLastSaveWouldWaitFor) {
  restart_with_two_kept();
  disks_[0].hook = [&](const std::string& call, const Path& path) {
    if (is_verifying(call, path) && !engines_[0]->stopping()) {
      ranks_[0].stop();
      std::this_thread::sleep_for(kPollInterval);
    }
  };
  in_background_ = true;
  ASSERT_EQ(save(begin(3), 3), Names(kRanks));
  disks_[0].hook = nullptr;
  EXPECT_TRUE(engines_[0]->stopping());
  EXPECT_EQ(open(root_).checkpoints().size(), 3U);
}

TEST_F(RanksTest, AFileLeftByAnEarlierAttemptIsNeverCommitted) {
  ASSERT_EQ(save(begin(1), 1), Names(kRanks));
  const std::string ticket = begin(1);
  std::filesystem::copy(root_ / "step-1" / dcp_member_name(3),
                        root_ / Ticket::parse(ticket).scratch);

  for (const std::string& error : save(ticket, 1)) {
    EXPECT_NE(error.find("rank 3"), std::string::npos) << error;
  }
  EXPECT_EQ(open(root_).history().size(), 1U);
}

}  // namespace
}  // namespace waypost
