#include <csignal>
#include <future>

#include "run/engine.hpp"
#include "support.hpp"

namespace waypost {
namespace {

// Inside a test, the bare name means testing::Test::Run.
using Training = waypost::Run;
using RunTest = FolderTest;

void track(Training& run, const std::string& name, std::vector<float>& weights) {
  run.track(
      name, [&] { return Tensor::view(weights.data(), DType::Float32, {std::ssize(weights)}); },
      [&](const Value& saved) { weights = floats(saved); });
}

std::vector<std::int64_t> steps_of(const std::vector<Checkpoint>& checkpoints) {
  std::vector<std::int64_t> steps;
  steps.reserve(checkpoints.size());
  for (const Checkpoint& checkpoint : checkpoints) {
    steps.push_back(checkpoint.step);
  }
  return steps;
}

TEST_F(RunTest, StoresItsConfigAndWarnsOfWhatDiffers) {
  const Value shared = List{{1, 2}};
  Training(root_, {.config = Dict{{"lr", 0.1}, {"a", shared}, {"b", shared}}}).save(1).wait();
  const Value info = open(root_).checkpoints().at(0).info();
  EXPECT_EQ(info.at("config").at("lr").as_float(), 0.1);
  EXPECT_FALSE(info.at("versions").at("waypost").as_string().empty());

  Training(root_, {.config = Dict{{"lr", 0.1}, {"a", shared}, {"b", shared}}}).resume();
  EXPECT_EQ(take_warnings(), "");
  Training(root_, {.config = Dict{{"lr", 0.2}, {"a", shared}, {"b", shared}}}).resume();
  EXPECT_MENTIONS(take_warnings(), ": 'lr' was 0.1 and is now 0.2.");
  EXPECT_THROW(Training(root_, {.config = Tensor::zeros(DType::Float32, {1})}), UsageError);
}

TEST_F(RunTest, SavesKeepsAndResumes) {
  const RunOptions options{{Last(1), Best(1, "loss", Mode::Min)}, {Every(2)}};
  std::vector<float> weights(1000);
  for (const std::int64_t until : {4, 9}) {
    Training run(root_, options);
    track(run, "weights", weights);
    EXPECT_EQ(run.resume().has_value(), until == 9);
    for (std::int64_t step = run.step() + 1; step <= until; ++step) {
      weights[0] += 1;
      if (run.due(step, step == until)) {
        run.save(step, {{"loss", std::abs(static_cast<double>(step) - 4)}}, {Dict{{"note", "hi"}}});
      }
    }
    weights[0] = -100;
    run.close();
  }
  const RunView view = open(root_);
  EXPECT_EQ(steps_of(view.checkpoints()), (std::vector<std::int64_t>{4, 9}));
  EXPECT_EQ(steps_of(view.history()), (std::vector<std::int64_t>{2, 4, 6, 8, 9}));
  EXPECT_EQ(view.best()->step, 4);
  const Value latest = load(view.latest()->path);
  EXPECT_EQ(floats(latest.at("weights"))[0], 9);
  EXPECT_EQ(latest.at("note").as_string(), "hi");
  EXPECT_EQ(latest.at("metrics").at("loss").as_float(), 5);
}

TEST_F(RunTest, ResumeFallsBackPastDamageAndNeverStartsOverSilently) {
  std::vector<float> weights(1000, 1);
  Training run(root_);
  track(run, "weights", weights);
  const auto harm = [](const Checkpoint& checkpoint) {
    std::string bytes = contents(checkpoint.path);
    bytes[bytes.size() / 2] ^= 1;
    overwrite(checkpoint.path, bytes);
  };
  const Checkpoint first = run.save(1).wait();
  weights[0] = 2;
  harm(run.save(2).wait());
  EXPECT_EQ(run.resume()->step, 1);
  EXPECT_EQ(weights[0], 1);
  EXPECT_NE(take_warnings().find("step-00000002.pt: tensor 'weights'"), std::string::npos);
  harm(first);
  EXPECT_THROW(run.resume(), DamagedError);
}

TEST_F(RunTest, AFailedResumeLeavesTheObjectsAsTheyWere) {
  std::vector<float> weights = {1};
  int value = 1;
  Training run(root_);
  track(run, "weights", weights);
  run.track(
      "picky", [&] { return value; },
      [&](const Value& saved) {
        value = static_cast<int>(saved.as_int());
        if (value == 1) {
          throw MismatchError("no");
        }
      });
  run.save(1);
  weights = {2};
  value = 2;
  EXPECT_THROW(run.resume(), MismatchError);
  EXPECT_EQ(weights[0], 2);
  EXPECT_EQ(value, 2);

  ResumeOptions options;
  options.skip = {"picky"};
  run.resume(1, options);
  EXPECT_EQ(weights[0], 1);
  options.skip = {"typo"};
  EXPECT_THROW(run.resume(Which::Latest, options), UsageError);
}

TEST_F(RunTest, InitIsForNewRunsOnly) {
  save(Dict{{"weights", counting(2, 5)}}, root_ / "start.pt");
  std::vector<float> weights(2);
  Training run(root_ / "run");
  track(run, "weights", weights);
  EXPECT_FALSE(run.resume(Which::Latest, {root_ / "start.pt"}));
  EXPECT_EQ(weights, (std::vector<float>{5, 6}));
  weights[0] = 7;
  run.save(1);
  EXPECT_TRUE(run.resume(Which::Latest, {root_ / "start.pt"}));
  EXPECT_EQ(weights[0], 7);
}

TEST_F(RunTest, ASignalMakesTheNextStepDue) {
  RunOptions options;
  options.stop_on = {SIGUSR1};
  Training run(root_, options);
  EXPECT_FALSE(run.due(1));
  std::raise(SIGUSR1);
  EXPECT_FALSE(run.stopping());
  EXPECT_TRUE(run.due(2));
  EXPECT_TRUE(run.stopping());
}

TEST_F(RunTest, PinningBesideAWriterNeverLosesThePinned) {
  Training run(root_, {{Last(1)}});
  run.save(1).wait();
  auto pinner = std::async(std::launch::async, [&] {
    std::vector<Checkpoint> pinned(20);
    std::generate(pinned.begin(), pinned.end(), [&] { return open(root_).pin(Which::Latest); });
    return pinned;
  });
  for (std::int64_t step = 2; step < 40; ++step) {
    run.save(step);
  }
  const auto pinned = pinner.get();
  run.close();
  for (const Checkpoint& checkpoint : pinned) {
    EXPECT_TRUE(verify(checkpoint.path).ok());
  }
}

TEST_F(RunTest, AStalledSaveHoldsTheValuesAtItsCallAndItsFailureIsThrownOnce) {
  HookedFileSystem fs;
  const auto engine = Engine::open(fs, root_, {});
  std::promise<void> release;
  const auto released = release.get_future().share();
  const Tensor tensor = counting(4);
  const auto save_step = [&](std::int64_t step) {
    return engine->save(step, {}, {Dict{{"tensor", tensor}}}, nullptr, false, false);
  };
  fs.hook = [&](const std::string& call, const Path& path) {
    if (call == "sync" && path.filename().native().starts_with(".step-00000002")) {
      throw IoError(EIO, path, "could not sync");
    }
    if (call == "write") {
      released.wait();
    }
  };
  const auto first = save_step(1);
  tensor.elements<float>()[0] = 9;
  EXPECT_THROW(engine->close(Seconds(0.01)), TimeoutError);
  release.set_value();
  EXPECT_EQ(floats(load(first.wait().path).at("tensor"))[0], 0);

  save_step(2);
  EXPECT_THROW(engine->wait({}), IoError);
  save_step(3);
  engine->close({});
  EXPECT_EQ(names_in(root_), (Names{"latest.pt", "step-00000001.pt", "step-00000003.pt"}));
}

TEST_F(RunTest, AFailureThatNobodyHearsOfSetsTheExitStatus) {
  const auto fail_unheard = [&] {
    Training run(root_ / "run");
    std::filesystem::remove_all(root_ / "run");
    run.save(1);
  };
  EXPECT_EXIT((fail_unheard(), std::exit(0)), testing::ExitedWithCode(1), "step 1 was not saved");
}

}  // namespace
}  // namespace waypost
