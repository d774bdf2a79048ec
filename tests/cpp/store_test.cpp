#include "waypost/store.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>
#include <thread>

namespace waypost {
namespace {

Tensor filled(float number, std::int64_t count = 20'000) {
  Tensor tensor = Tensor::zeros(DType::Float32, {count});
  std::ranges::fill(tensor.elements<float>(), number);
  return tensor;
}

// NaN unless all elements are equal.
float sole_number(const Value& tensor) {
  const auto numbers = tensor.as<Tensor>().elements<float>();
  const bool same = std::ranges::all_of(numbers, [&](float each) { return each == numbers[0]; });
  return same ? numbers[0] : std::numeric_limits<float>::quiet_NaN();
}

Path folder_of(const SharedStore& store) {
  return "/dev/shm/waypost-" + std::to_string(::geteuid()) + "-" + store.name();
}

std::ptrdiff_t files_of(const SharedStore& store) {
  return std::distance(std::filesystem::directory_iterator(folder_of(store)), {});
}

TEST(Store, GivesBackEveryKindOfValueThroughAnotherHandle) {
  SharedStore writer;
  const SharedStore reader = SharedStore::open(writer.name());
  writer.update({{"none", Value()}, {"flag", true}, {"count", -3}, {"rate", 0.5}, {"text", "hi"}});
  writer.set("small", Dict{{"w", filled(1, 3)}, {"empty", filled(0, 0)}});
  writer.set("large", List{{filled(2), Bytes{std::string(9000, 'x')}}});

  EXPECT_TRUE(reader.get("none")->is_none());
  EXPECT_TRUE(reader.get("flag")->as_bool());
  EXPECT_EQ(reader.get("count")->as_int(), -3);
  EXPECT_EQ(reader.get("rate")->as_float(), 0.5);
  EXPECT_EQ(reader.get("text")->as_string(), "hi");
  EXPECT_EQ(sole_number(reader.get("small")->at("w")), 1);
  EXPECT_EQ(sole_number(reader.get("large")->as<List>().items[0]), 2);
  EXPECT_FALSE(reader.get("absent"));
  EXPECT_EQ(reader.keys().front(), "none");
  EXPECT_EQ(reader.get_many({"count", "absent", "text"}).entries.size(), 2U);
}

TEST(Store, LivesUntilItsLastHandleCloses) {
  SharedStore first;
  SharedStore second = SharedStore::open(first.name());
  EXPECT_THROW(SharedStore{first.name()}, BusyError);
  first.set("w", filled(1));
  const Value view = *first.view("w");

  first.close();
  EXPECT_THROW(first.get("w"), UsageError);
  EXPECT_TRUE(second.contains("w"));
  second.close();

  EXPECT_FALSE(std::filesystem::exists(folder_of(first)));
  EXPECT_THROW(SharedStore::open(first.name()), IoError);
  EXPECT_EQ(sole_number(view), 1);
}

TEST(Store, RefusesAFolderThatOthersCanWriteTo) {
  const SharedStore store;
  ASSERT_EQ(::chmod(folder_of(store).c_str(), 0777), 0);
  EXPECT_THROW(SharedStore::open(store.name()), IoError);
  ASSERT_EQ(::chmod(folder_of(store).c_str(), 0700), 0);
}

TEST(Store, KeepsAViewUnchangedAndItsWritesPrivate) {
  SharedStore store;
  store.set("w", filled(0));
  const Value view = *store.view("w");
  store.view("w")->as<Tensor>().elements<float>()[0] = 7;
  EXPECT_EQ(sole_number(*store.get("w")), 0);

  for (int version = 1; version < 10; ++version) {
    store.set("w", filled(static_cast<float>(version)));
  }
  EXPECT_EQ(sole_number(view), 0);
  EXPECT_EQ(files_of(store), 4);  // The control page, the log, the block and its spare.
  store.erase("w");
  EXPECT_EQ(files_of(store), 2);
}

TEST(Store, RemovesWhatADeadWriterLeft) {
  const SharedStore store;
  std::ofstream(folder_of(store) / "block-999") << "half";
  SharedStore::open(store.name());
  EXPECT_EQ(files_of(store), 2);
}

TEST(Store, NeverRepeatsAVersion) {
  SharedStore store;
  store.set("a", 1);
  store.append("r", 0.5, 10);
  const Value early = store.state_dict();
  store.set("a", 2);
  EXPECT_TRUE(store.erase("a"));
  EXPECT_FALSE(store.erase("a"));
  store.set("a", 3);
  EXPECT_EQ(store.version("a"), 3U);

  store.load_state_dict(early);
  EXPECT_EQ(store.get("a")->as_int(), 1);
  EXPECT_EQ(store.version("a"), 4U);
  EXPECT_EQ(store.series("r").size(), 1U);

  SharedStore restarted;
  restarted.load_state_dict(store.state_dict());
  EXPECT_EQ(restarted.version("a"), 4U);
}

TEST(Store, ChangesNothingWhenAWriteIsRefused) {
  SharedStore store;
  store.update({{"text", "x"}, {"most", std::numeric_limits<std::int64_t>::max()}});
  EXPECT_THROW(store.increment("text"), MismatchError);
  EXPECT_THROW(store.increment("most"), LimitError);
  EXPECT_THROW(store.update({{"w", filled(1)}, {"__series__", 1}}), UsageError);
  EXPECT_THROW(store.load_state_dict(Dict{{"__series__", 1}}), MismatchError);
  EXPECT_EQ(store.version("text") + store.version("most") + store.version("w"), 2U);
  EXPECT_EQ(files_of(store), 2);
}

TEST(Store, PullsEachVersionOnceAndChecksShapesFirst) {
  SharedStore store;
  const Value model = Dict{{"a", filled(0)}, {"b", filled(0, 2)}};
  EXPECT_FALSE(store.pull("w", model));
  store.set("w", Dict{{"a", filled(1)}, {"b", filled(1, 2)}});
  EXPECT_TRUE(store.pull("w", model));
  EXPECT_FALSE(store.pull("w", model));
  EXPECT_TRUE(store.pull("w", Dict{{"a", filled(0)}, {"b", filled(0, 2)}}));

  store.set("w", Dict{{"a", filled(2)}, {"b", filled(2, 3)}});
  EXPECT_THROW(store.pull("w", model), MismatchError);
  EXPECT_EQ(sole_number(model.at("a")), 1);
}

TEST(Store, WakesAWaiterAtAWriteOrAClose) {
  SharedStore store;
  EXPECT_THROW(store.wait("a", 0, Seconds(0.01)), TimeoutError);
  std::thread writer([&] { SharedStore::open(store.name()).set("a", 1); });
  EXPECT_EQ(store.wait("a", 0), 1U);
  writer.join();
  std::thread closer([&] { store.close(); });
  EXPECT_THROW(store.wait("a", 1), UsageError);
  closer.join();
}

TEST(Store, LosesNoWriteAndTearsNoReadAmongThreads) {
  SharedStore store;
  constexpr int kWriters = 3;
  constexpr int kRounds = 150;
  std::atomic<int> writing = kWriters;
  const auto write = [&](SharedStore handle) {
    for (int round = 0; round < kRounds; ++round) {
      const auto number = static_cast<float>(handle.increment("count").as_int());
      // The padding fills several logs.
      handle.update({{"a", filled(number, 2000)},
                     {"b", filled(number, 2000)},
                     {"padding", std::string(4000, 'x')}});
      handle.append("points", number, round);
    }
    --writing;
  };
  const auto read = [&](const SharedStore& handle) {
    while (writing > 0) {
      if (const Value pair = handle.get_many({"a", "b"}); !pair.as<Dict>().entries.empty()) {
        EXPECT_EQ(sole_number(pair.at("a")), sole_number(pair.at("b")));
      }
    }
  };
  {
    const std::jthread shared_reader(read, store);
    const std::jthread own_reader(read, SharedStore::open(store.name()));
    const std::jthread first(write, store);
    const std::jthread second(write, store);
    const std::jthread third(write, SharedStore::open(store.name()));
  }
  EXPECT_EQ(store.get("count")->as_int(), kWriters * kRounds);
  EXPECT_EQ(store.series("points").size(), std::size_t{kWriters} * kRounds);
  EXPECT_FALSE(std::filesystem::exists(folder_of(store) / "log-1"));
}

}  // namespace
}  // namespace waypost
