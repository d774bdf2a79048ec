#include <zlib.h>

#include <random>

#include "io/crc32.hpp"
#include "io/durable.hpp"
#include "io/memory.hpp"
#include "io/memory_claim.hpp"
#include "io/staging.hpp"
#include "io/threads.hpp"
#include "support.hpp"

namespace waypost {
namespace {

std::vector<std::byte> random_bytes(std::size_t count, std::mt19937& random) {
  std::vector<std::byte> bytes(count);
  for (std::byte& byte : bytes) {
    byte = static_cast<std::byte>(random());
  }
  return bytes;
}

TEST(Crc32, EqualsZlibsAtAnyLengthAlignmentAndSplit) {
  std::mt19937 random(1);
  const auto memory = random_bytes(20'000, random);
  for (int round = 0; round < 2000; ++round) {
    const auto bytes = std::span(memory).subspan(random() % 100, random() % 19'000);
    const auto head = bytes.first(random() % (bytes.size() + 1));
    const auto tail = bytes.subspan(head.size());
    const auto expected = crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    ASSERT_EQ(crc32(bytes), expected);
    ASSERT_EQ(crc32(tail, crc32(head)), expected);
    ASSERT_EQ(join_crc32(crc32(head), crc32(tail), tail.size()), expected);
  }
}

using MemoryBudget = FolderTest;

// Each claim opens the files anew, so claims of one process meet as those of several do.
TEST_F(MemoryBudget, AllClaimsTogetherGetHalfOfWhatEachLimitLeavesFree) {
  overwrite(root_ / "machine", "");
  overwrite(root_ / "job", "");
  const std::vector<MemoryLimit> in_job = {{root_ / "machine", 1000}, {root_ / "job", 400}};
  const auto outside = std::span(in_job).first(1);
  std::vector<std::shared_ptr<MemoryClaim>> ranks(8);
  std::ranges::generate(ranks, [&] { return claim_within(60, in_job); });
  EXPECT_EQ(std::ranges::count(ranks, nullptr), 5);

  EXPECT_FALSE(claim_within(321, outside));
  EXPECT_TRUE(claim_within(320, outside));
  ranks[1].reset();
  EXPECT_FALSE(claim_within(61, in_job));
  EXPECT_TRUE(claim_within(60, in_job));
}

TEST_F(MemoryBudget, TheKernelsOwnFilesHoldClaims) {
  std::vector<MemoryLimit> limits = memory_limits();
  ASSERT_FALSE(limits.empty());
  constexpr std::uint64_t kVast = 1ULL << 50U;  // Other processes' claims are nothing beside it.
  for (MemoryLimit& limit : limits) {
    limit.free_bytes = 3 * kVast;
    const auto claim = claim_within(kVast, {&limit, 1});
    EXPECT_TRUE(claim) << limit.file;
    EXPECT_FALSE(claim_within(kVast, {&limit, 1})) << limit.file;
  }
  EXPECT_FALSE(claim_memory(kVast, std::nullopt));
  EXPECT_TRUE(claim_memory(kVast, kVast));
  EXPECT_FALSE(claim_memory(1, 0));
}

using ReplaceFile = FolderTest;

TEST_F(ReplaceFile, TheNewBytesAreNeverOpenToMoreReadersThanTheOld) {
  using std::filesystem::perms;
  const Path target = root_ / "private";
  replace_file(real_file_system(), target, text_producer("old"), Scratch::File);
  const perms old = perms::owner_read | perms::group_read;
  std::filesystem::permissions(target, old);
  HookedFileSystem fs;
  int looks = 0;
  fs.after = [&](const std::string& call, const Path& path) {
    if (call == "create" || call == "write") {
      const perms others = std::filesystem::status(path).permissions() & ~perms::owner_all;
      EXPECT_EQ(others, perms::none) << call;
      ++looks;
    }
  };
  replace_file(fs, target, text_producer("new"), Scratch::File);
  EXPECT_EQ(looks, 2);
  EXPECT_EQ(std::filesystem::status(target).permissions(), old);
}

TEST(StreamingCopy, CopiesExactlyItsRangeAtAnyAlignment) {
  std::mt19937 random(2);
  const auto source = random_bytes(10'000, random);
  for (int round = 0; round < 300; ++round) {
    std::vector<std::byte> actual(source.size());
    std::vector<std::byte> expected(source.size());
    const std::size_t from = random() % 100;
    const std::size_t to = random() % 100;
    const std::size_t size = random() % 9000;
    streaming_copy(std::span(actual).subspan(to, size), &source[from]);
    std::copy_n(&source[from], size, &expected[to]);
    ASSERT_EQ(actual, expected);
  }
}

TEST(ParallelFor, RunsEachTaskOnceAndRethrows) {
  std::vector<int> runs(1000);
  parallel_for(runs.size(), 4, [&](std::size_t task, std::size_t /*worker*/) { ++runs[task]; });
  EXPECT_EQ(runs, std::vector<int>(1000, 1));
  const auto failing = [](std::size_t task, std::size_t /*worker*/) {
    if (task == 500) {
      throw LimitError("task");
    }
  };
  EXPECT_THROW(parallel_for(1000, 4, failing), LimitError);
}

TEST(StagingPool, ReusesItsMemoryAndWaitsAtItsLimit) {
  StagingPool pool(10'000);
  EXPECT_EQ(pool.lease(10'001), nullptr);
  const auto first = pool.lease(6000);
  std::atomic<bool> returned = false;
  std::thread giver([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    returned = true;
    pool.give_back(first);
  });
  EXPECT_EQ(pool.lease(6000), first);
  EXPECT_TRUE(returned);
  giver.join();
}

using Durable = FolderTest;

TEST_F(Durable, NewFoldersAreSyncedIntoTheirParents) {
  HookedFileSystem fs;
  make_directories(fs, root_);
  std::vector<Path> synced;
  fs.hook = [&](const std::string& call, const Path& path) {
    if (call == "syncdir") {
      synced.push_back(path);
    }
  };
  make_directories(fs, root_ / "a" / "b");
  EXPECT_EQ(synced, (std::vector<Path>{root_, root_ / "a"}));

  synced.clear();
  std::filesystem::create_directories(root_ / "c" / "d");
  for (int round = 0; round < 2; ++round) {
    make_directories(fs, root_ / "c" / "d");
    EXPECT_EQ(synced, (std::vector<Path>{root_, root_ / "c"}));
  }
}

TEST_F(Durable, AFolderInAParentThatCannotBeReadIsStillUsable) {
  HookedFileSystem fs;
  fs.hook = [&](const std::string& call, const Path& path) {
    if (call == "syncdir" && path != root_) {
      throw IoError(EACCES, path, call);
    }
  };
  make_directories(fs, root_ / "a");
  EXPECT_EQ(names_in(root_), Names{"a"});
}

}  // namespace
}  // namespace waypost
