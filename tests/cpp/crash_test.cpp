// Nothing acknowledged is lost, on a disk that keeps no more than it must.
#include <cstdio>
#include <cstdlib>

#include "explorer.hpp"
#include "support.hpp"

namespace waypost {
namespace {

// Unoptimized and under a sanitizer, failing every call would take minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr std::size_t kFailureStride = 7;
#else
constexpr std::size_t kFailureStride = 1;
#endif

class EachStory : public testing::TestWithParam<std::size_t> {
 protected:
  void TearDown() override {
    const Explorer::Counts& counts = explorer_.counts;
    std::printf("%d cuts, %d failed calls, %d short or interrupted, %d images, %d recovered\n",
                counts.cuts, counts.failures, counts.interruptions, counts.images, counts.disks);
  }

  const bool thorough_ = std::getenv("WAYPOST_SLOW") != nullptr;
  Explorer explorer_{stories()[GetParam()], thorough_ ? 16 : 3};
};

TEST_P(EachStory, SurvivesAKillOrPowerCutAtEveryCall) {
  EXPECT_NO_THROW(explorer_.cut_every_call());
  EXPECT_NO_THROW(explorer_.cut_every_sequel());
}

TEST_P(EachStory, SurvivesAFailureOfEveryCall) {
  EXPECT_NO_THROW(explorer_.fail_every_call(thorough_ ? 1 : kFailureStride));
  EXPECT_NO_THROW(explorer_.interrupt_every_transfer());
}

INSTANTIATE_TEST_SUITE_P(Crash, EachStory, testing::Range<std::size_t>(0, stories().size()),
                         [](const auto& each) { return stories()[each.param].name; });

}  // namespace
}  // namespace waypost
