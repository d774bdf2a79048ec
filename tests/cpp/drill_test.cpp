// Drills on a job that uses the C++ Run. The job is this program, which the drill starts again.
#include "ops/drill/drill.hpp"

#include <cstdint>
#include <filesystem>
#include <string>

#include "run/drill/job.hpp"
#include "support.hpp"

namespace waypost {
namespace {

// Adds up the steps. A flawed job keeps its increment in a variable that is not tracked.
void train_in_drill(bool is_flawed) {
  std::int64_t total = 0;
  std::int64_t increment = 0;
  Run run("never-made", {.every = {Every(1000)}});
  run.track(
      "total", [&] { return Value(total); }, [&](const Value& saved) { total = saved.as_int(); });
  run.resume();
  for (std::int64_t step = run.step() + 1; step < 10; ++step) {
    total += is_flawed ? ++increment : step;
    if (run.due(step)) {
      run.save(step);
    }
  }
}

drill::Findings drill_this_test() {
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  return drill::run_drill(
      {.command = {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_filter=Drill." + name},
       .saves = 3});
}

TEST(Drill, FindsASoundJobExact) {
  if (drill::is_active()) {
    return train_in_drill(false);
  }
  const drill::Findings findings = drill_this_test();
  EXPECT_EQ(findings.result, drill::Result::Exact) << findings.summary;
  EXPECT_EQ(findings.restarts, 3U);
  EXPECT_FALSE(std::filesystem::exists("never-made"));
}

TEST(Drill, FindsAnUntrackedCounter) {
  if (drill::is_active()) {
    return train_in_drill(true);
  }
  const drill::Findings findings = drill_this_test();
  EXPECT_EQ(findings.result, drill::Result::NotExact) << findings.summary;
  ASSERT_EQ(findings.differences.size(), 1U);
  EXPECT_EQ(findings.differences[0].key, "total");
  EXPECT_MENTIONS(findings.causes.at(0), "a counter");
}

}  // namespace
}  // namespace waypost
