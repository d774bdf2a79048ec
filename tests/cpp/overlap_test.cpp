#include <sys/mman.h>

#include <future>

#include "run/engine.hpp"
#include "support.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

class OverlapTest : public FolderTest {
 protected:
  static LateCopy::Region region_of(const Tensor& tensor) {
    return {tensor.data(), tensor.size_bytes()};
  }

  // Offers `weights_` and `tiny_`, but not `buffer_`.
  std::shared_ptr<LateCopy> offer() const {
    return std::make_shared<LateCopy>(std::vector{region_of(weights_), region_of(tiny_)});
  }

  Pending<Checkpoint> save_late(std::int64_t step, const std::shared_ptr<LateCopy>& late) {
    return engine_->save(step, {}, {state_}, nullptr, false, false, late);
  }

  std::string failure_of(const Pending<Checkpoint>& pending) {
    try {
      pending.wait();
    } catch (const UsageError& error) {
      EXPECT_TRUE(engine_->view().checkpoints().empty());
      EXPECT_EQ(names_in(root_), Names());
      return error.what();
    }
    return "it was committed";
  }

  const Tensor weights_ = counting(2'200'000);  // Three tasks.
  const Tensor buffer_ = counting(100'000);
  const Tensor tiny_ = counting(10);
  const Value state_ = Dict{{"model", Dict{{"weights", weights_}, {"buffer", buffer_}}},
                            {"tied", weights_},
                            {"tiny", tiny_}};
  std::shared_ptr<Engine> engine_ = Engine::open(real_file_system(), root_, {});
};

TEST_F(OverlapTest, TheFileIsTheStateAtTheCall) {
  for (const std::int64_t step : {1, 2}) {
    const Value expected = deep_copy(state_);
    const auto late = offer();
    const auto pending = save_late(step, late);
    auto copier = std::async(std::launch::async, [&] {
      late->run();
      late->finish({}, state_);
    });
    if (step == 2) {
      late->hurry();
    }
    buffer_.elements<float>()[0] += 1;
    tiny_.elements<float>()[0] += 1;
    copier.get();
    weights_.elements<float>()[0] += 1;

    const Value saved = load(pending.wait().path);
    for (const char* key : {"weights", "buffer"}) {
      EXPECT_TRUE(floats(saved.at("model").at(key)) == floats(expected.at("model").at(key)));
    }
    EXPECT_EQ(floats(saved.at("tiny")), floats(expected.at("tiny")));
  }
}

TEST_F(OverlapTest, NothingIsWrittenBeforeTheOwnerHasFinished) {
  const auto late = offer();
  const auto pending = save_late(1, late);
  late->run();
  EXPECT_THROW(engine_->close(Seconds(0.05)), TimeoutError);
  EXPECT_EQ(names_in(root_), Names());
  late->finish({}, state_);
  EXPECT_EQ(pending.wait().step, 1);
}

TEST_F(OverlapTest, ASampledChangeFailsTheSaveByName) {
  const auto late = offer();
  const auto pending = save_late(1, late);
  weights_.elements<float>().back() = -1;
  late->run();
  late->finish({}, state_);
  const std::string message = failure_of(pending);
  EXPECT_TRUE(message.starts_with("step 1 was not saved: 'model.weights'")) << message;
  EXPECT_NE(message.find("'tied'"), std::string::npos);
}

TEST_F(OverlapTest, AReportedChangeCountsOnlyForWhatWasCopiedLate) {
  for (const Tensor* changed : {&weights_, &tiny_}) {
    const auto late = offer();
    const auto pending = save_late(1, late);
    late->run();
    late->finish(std::vector<const std::byte*>{changed->data()}, state_);
    EXPECT_EQ(failure_of(pending) == "it was committed", changed == &tiny_);
  }
}

TEST_F(OverlapTest, MemoryThatIsGoneFailsTheSaveWithoutACrash) {
  const Buffer memory(1U << 20U);
  Tensor tensor = counting(1 << 18);
  tensor.storage = std::make_shared<Storage>(Storage{memory.bytes().data(), 1U << 20U, "cpu", {}});
  const Value state = Dict{{"gone", tensor}};
  const auto late = std::make_shared<LateCopy>(std::vector{region_of(tensor)});
  const auto pending = engine_->save(1, {}, {state}, nullptr, false, false, late);
  ASSERT_EQ(::mprotect(memory.bytes().data(), memory.bytes().size(), PROT_NONE), 0);
  late->run();
  EXPECT_EQ(late->finish({}, state), LateCopy::Starts{tensor.data()});
  EXPECT_TRUE(failure_of(pending).starts_with("step 1 was not saved: 'gone' changed"));
}

TEST_F(OverlapTest, ACopyThatNeverRanFailsTheSave) {
  const auto late = offer();
  const auto pending = save_late(1, late);
  late->finish({}, state_);
  EXPECT_EQ(failure_of(pending), "step 1 was not saved: its background copy was cut short");
}

TEST_F(OverlapTest, AStateTooLargeToStageIsWrittenDuringTheCall) {
  engine_ = Engine::open(real_file_system(), root_, {.max_staging_bytes = 1000});
  const auto late = offer();
  const auto pending = save_late(1, late);
  EXPECT_TRUE(pending.done());
  late->run();
  late->finish(std::vector<const std::byte*>{weights_.data()}, state_);
  EXPECT_TRUE(floats(load(pending.wait().path).at("tied")) == floats(weights_));
}

}  // namespace
}  // namespace waypost
