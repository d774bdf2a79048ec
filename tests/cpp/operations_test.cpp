// Divergence, rewinds, slim checkpoints and costs, from C++.
#include <cmath>
#include <cstring>
#include <future>
#include <random>

#include "catalog/retention/spelling.hpp"
#include "hooked_file_system.hpp"
#include "run/engine.hpp"
#include "support.hpp"
#include "value/dtype_table.hpp"
#include "value/nan.hpp"
#include "value/numbers.hpp"

namespace waypost {
namespace {

using OperationsTest = FolderTest;

bool decodes_to_nan(DType dtype, const std::byte* item) {
  std::vector<double> numbers(numbers_per_item(dtype));
  decode_numbers(dtype, item, numbers);
  return std::ranges::any_of(numbers, [](double number) { return std::isnan(number); });
}

// Every value of the top byte and of the next, since a NaN differs from infinity in any low bit.
TEST(NanTest, IsFoundInEveryDtypeAtAnyPlaceAndAlignment) {
  std::mt19937 random(1);
  for (const DTypeInfo& info : dtype_table()) {
    constexpr std::size_t kItems = 71;
    const std::size_t size = info.item_size;
    for (unsigned top = 0; top < (size == 1 ? 0x100U : 0x10000U);
         top += size == 1 || (top & 0x7800U) == 0x7800U ? 1 : 61) {
      std::vector<std::byte> memory(kItems * size + 1);
      std::byte* item = memory.data() + 1 + random() % kItems * size;
      item[0] = size > 2 && random() % 2 == 0 ? std::byte{1} : std::byte{0};
      std::memcpy(item + size - std::min<std::size_t>(size, 2), &top,
                  std::min<std::size_t>(size, 2));
      ASSERT_EQ(holds_nan(info.dtype, std::span(memory).subspan(1)),
                decodes_to_nan(info.dtype, item))
          << info.name << " " << top;
    }
  }
}

TEST(RuleSpellingTest, EachRuleReadsBackAsItWasWritten) {
  for (const KeepRule& rule : std::vector<KeepRule>{Last(2), Last(1, {"model", "ema"}),
                                                    Best(3, "val:top/1", Mode::Max, {"model"}),
                                                    Every(1000), Every(Seconds(0.5), {"model"})}) {
    EXPECT_EQ(parse_rule(rule_argument(rule)), rule);
  }
  EXPECT_EQ(parse_rule("every:2h"), KeepRule(Every(Seconds(7200))));
  for (const char* text : {"", "last", "last:0", "last:1:2", "best:1:loss", "best:1::min",
                           "every:h", "last:1:only="}) {
    EXPECT_THROW(parse_rule(text), UsageError) << text;
  }
}

struct Job {
  explicit Job(const Path& path, const RunOptions& options) : run(path, options) {
    for (const auto& [name, values] :
         {std::pair("model", &model), std::pair("history", &history)}) {
      run.track(
          name,
          [own = values] { return Tensor::view(own->data(), DType::Float32, {std::ssize(*own)}); },
          [own = values](const Value& saved) { *own = floats(saved); });
    }
  }

  std::vector<float> model = std::vector<float>(1000);
  std::vector<float> history = std::vector<float>(2000);
  waypost::Run run;
};

TEST_F(OperationsTest, AResumePassesOverADivergenceAndARewindGoesFurtherBack) {
  Job job(root_, {{Last(2)}});
  for (int step = 1; step <= 5; ++step) {
    job.history[0] = step > 1 ? NAN : 0;
    job.model[999] = step > 2 ? NAN : 1;
    EXPECT_EQ(job.run.save(step).wait().diverged, step > 2);
  }
  EXPECT_MENTIONS(take_warnings(), "'model' holds NaN at step 3");
  EXPECT_EQ(job.run.resume().value().step, 2);
  EXPECT_MENTIONS(take_warnings(), "step-00000005.pt: 'model' holds NaN");
  job.run.rewind(1);
  EXPECT_EQ(job.run.resume().value().step, 1);
  EXPECT_EQ(job.run.prune({}, true).size(), 3);
  EXPECT_EQ(job.run.checkpoints().size(), 4);
  EXPECT_EQ(job.run.stats().saves, 5);
}

TEST_F(OperationsTest, ARewriteHoldsUpNoSaveAndYieldsToAPin) {
  HookedFileSystem fs;
  std::promise<void> reached;
  std::promise<void> release;
  std::once_flag once;
  fs.gate = [&](const std::string& call, const Path& path) {
    if (call == "write" && path.filename().native().starts_with(".slim.")) {
      std::call_once(once, [&] {
        reached.set_value();
        release.get_future().wait();
      });
    }
  };
  const auto engine = Engine::open(fs, root_, {{Last(9, {"model"})}});
  const Value state = Dict{{"model", Tensor::zeros(DType::Float32, {100})}, {"moments", 1}};
  for (int step = 1; step <= 4; ++step) {
    engine->save(step, {}, {state}, nullptr, false, false).wait();
    if (step == 2) {
      reached.get_future().wait();
    }
  }
  engine->view().pin(1);
  release.set_value();
  engine->close({});
  std::vector<bool> slim;
  for (const Checkpoint& each : open(root_).checkpoints()) {
    slim.push_back(each.slim);
  }
  EXPECT_EQ(slim, (std::vector{false, true, true, false}));
}

TEST_F(OperationsTest, AnOverheadIsNeverDueWhileASaveIsBeingWritten) {
  HookedFileSystem fs;
  RunOptions options;
  options.overhead = Overhead(0.99);
  const auto engine = Engine::open(fs, root_, options);
  std::promise<void> release;
  fs.gate = [held = release.get_future().share()](const std::string& call, const Path& /*path*/) {
    if (call == "write") {
      held.wait();
    }
  };
  EXPECT_TRUE(engine->due(1, false));
  engine->save(1, {}, {Dict{}}, nullptr, false, false);
  EXPECT_FALSE(engine->due(2, false));
  release.set_value();
  engine->wait({});
  EXPECT_TRUE(engine->due(3, false));
  engine->meter().note_blocked(Seconds(1e9));
  EXPECT_FALSE(engine->due(4, false));
}

}  // namespace
}  // namespace waypost
