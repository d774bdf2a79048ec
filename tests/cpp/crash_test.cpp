// Nothing acknowledged is lost, on a disk that keeps no more than it must.
#include <cstdio>
#include <cstdlib>

#include "explorer.hpp"
#include "support.hpp"

namespace waypost {
namespace {

struct Strides {
  std::size_t cuts = 1;
  std::size_t sequels = 1;
  std::size_t failures = 1;
  std::size_t cuts_after_failure = 1;
};

// Unoptimized and under a sanitizer, failing every call would take minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr Strides kFull = {1, 1, 7};
constexpr Strides kSampled = {23, 199, 61, 23};
#else
constexpr Strides kFull = {1, 1, 1};
constexpr Strides kSampled = {3, 23, 37, 23};
#endif

class EachStory : public testing::TestWithParam<std::size_t> {
 protected:
  void TearDown() override {
    const Explorer::Counts& counts = explorer_.counts;
    std::printf("%d cuts, %d failed calls, %d short or interrupted, %d images, %d recovered\n",
                counts.cuts, counts.failures, counts.interruptions, counts.images, counts.disks);
  }

  const bool thorough_ = std::getenv("WAYPOST_SLOW") != nullptr;
  const Story& story_ = stories()[GetParam()];
  const Strides strides_ = thorough_ ? Strides() : story_.sampled ? kSampled : kFull;
  Explorer explorer_{story_, thorough_ ? 16 : story_.sampled ? 1 : 3};
};

TEST_P(EachStory, SurvivesAKillOrPowerCutAtEveryCall) {
  EXPECT_NO_THROW(explorer_.cut_every_call(strides_.cuts));
  EXPECT_NO_THROW(explorer_.cut_every_sequel(strides_.sequels));
}

TEST_P(EachStory, SurvivesAFailureOfEveryCall) {
  EXPECT_NO_THROW(explorer_.fail_every_call(strides_.failures, strides_.cuts_after_failure));
  EXPECT_NO_THROW(explorer_.interrupt_every_transfer(strides_.cuts_after_failure));
}

INSTANTIATE_TEST_SUITE_P(Crash, EachStory, testing::Range<std::size_t>(0, stories().size()),
                         [](const auto& each) { return stories()[each.param].name; });

}  // namespace
}  // namespace waypost
