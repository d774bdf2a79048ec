#include "run/files.hpp"

#include "format/reader.hpp"
#include "support.hpp"

namespace waypost {
namespace {

using Files = FolderTest;

TEST_F(Files, EveryKindOfValueRoundTrips) {
  Tensor columns = counting(6);
  columns.shape = {3, 2};
  columns.strides = {1, 3};
  const Value shared = List{{1, 2.5}};
  save(Dict{{"tensor", columns},
            {7, Tuple{{true, Value(), Bytes{std::string("\0\xFF", 2)}}}},
            {"large", UINT64_MAX},
            {"a", shared},
            {"b", shared},
            {"object", Object{Global{"project", "Config"}, Tuple{{"text"}}}}},
       root_ / "file.pt");

  const Value loaded = load(root_ / "file.pt");
  EXPECT_EQ(floats(loaded.at("tensor")), (std::vector<float>{0, 3, 1, 4, 2, 5}));
  const auto& items = loaded.at(7).as<Tuple>().items;
  EXPECT_TRUE(items[0].as_bool() && items[1].is_none());
  EXPECT_EQ(items[2].as<Bytes>().data, std::string("\0\xFF", 2));
  EXPECT_EQ(loaded.at("large").as<BigInt>().bytes, std::string(8, '\xFF') + '\0');
  EXPECT_EQ(loaded.at("a").identity(), loaded.at("b").identity());
  EXPECT_EQ(loaded.at("object").as<Object>().type.as<Global>().full_name(), "project.Config");
  EXPECT_THROW(loaded.at("absent"), MismatchError);
  EXPECT_THROW(loaded.at("a").as_int(), MismatchError);
}

TEST_F(Files, ALoadedCycleIsFreedWithItsRoot) {
  const Value loop = List{{counting(4)}};
  loop.as<List>().items.push_back(loop);
  save(Dict{{"loop", loop}}, root_ / "file.pt");
  loop.as<List>().items.clear();

  Value loaded = load(root_ / "file.pt");
  const auto& items = loaded.at("loop").as<List>().items;
  EXPECT_EQ(items[1].identity(), loaded.at("loop").identity());
  const std::weak_ptr<Storage> memory = items[0].as<Tensor>().storage;
  loaded = Value();
  EXPECT_TRUE(memory.expired());
}

TEST_F(Files, DeepNestingIsRefusedWithoutOverflowingTheStack) {
  Value deep = List{};
  for (int level = 0; level < 200'000; ++level) {
    deep = List{{deep}};
  }
  EXPECT_THROW(save(deep, root_ / "file.pt"), LimitError);
}

TEST_F(Files, ATensorThatOutrunsItsMemoryIsRefused) {
  Tensor tensor = counting(4);
  tensor.shape = {5};
  EXPECT_THROW(save(tensor, root_ / "file.pt"), UsageError);
  EXPECT_EQ(names_in(root_), Names{});
}

TEST_F(Files, EveryChangedByteAndEveryTruncationIsRefused) {
  save(Dict{{"weight", counting(5)}}, root_ / "file.pt");
  const std::string sound = contents(root_ / "file.pt");
  const auto load_bytes = [](const std::string& bytes) {
    return Reader(memory_source(bytes_of(bytes)), "bytes", Check::WhatIsRead).load();
  };
  for (std::size_t at = 0; at < sound.size(); ++at) {
    std::string changed = sound;
    changed[at] = static_cast<char>(changed[at] ^ (1 << (at % 8)));
    EXPECT_THROW(load_bytes(changed), DamagedError) << at;
    EXPECT_THROW(load_bytes(sound.substr(0, at)), DamagedError) << at;
  }
}

// Headers and checksums must come out right wherever the edge of a chunk cuts them.
TEST_F(Files, StreamedAndStagedFilesAreEqualAroundTheEdgeOfAChunk) {
  const Tensor memory = Tensor::zeros(DType::UInt8, {8 << 20});
  for (std::int64_t short_by = 400; short_by < 1400; short_by += 37) {
    Tensor first = memory;
    first.shape = {(8 << 20) - short_by};
    const Value state = List{{first, counting(3)}};
    save(state, root_ / "streamed.pt");
    save_async(state, root_ / "staged.pt").wait();
    ASSERT_TRUE(verify(root_ / "staged.pt").ok()) << short_by;
    ASSERT_TRUE(contents(root_ / "streamed.pt") == contents(root_ / "staged.pt")) << short_by;
  }
}

TEST_F(Files, ShortAndInterruptedCallsLoseNoByte) {
  HookedFileSystem fs;
  fs.most_bytes = 1'000'003;
  int calls = 0;
  fs.hook = [&](const std::string& call, const Path& path) {
    if ((call == "write" || call == "read") && ++calls % 3 == 0) {
      throw IoError(EINTR, path, "interrupted");
    }
  };
  const Tensor tensor = counting(5'000'000);
  save_file(fs, tensor, root_ / "file.pt", nullptr);
  EXPECT_TRUE(floats(Reader(fs, root_ / "file.pt", Check::WholeFile).load()) == floats(tensor));
}

TEST_F(Files, AFailedWriteInAnyChunkLeavesTheOldFile) {
  save("old", root_ / "file.pt");
  const Tensor tensor = Tensor::zeros(DType::UInt8, {60 << 20});
  for (const int failing : {1, 4, 8}) {
    HookedFileSystem fs;
    int writes = 0;
    fs.hook = [&](const std::string& call, const Path& path) {
      if (call == "write" && ++writes == failing) {
        throw IoError(EIO, path, "could not write");
      }
    };
    EXPECT_THROW(save_file(fs, tensor, root_ / "file.pt", nullptr), IoError);
    EXPECT_EQ(names_in(root_), Names{"file.pt"});
    EXPECT_EQ(load(root_ / "file.pt").as_string(), "old");
  }
}

}  // namespace
}  // namespace waypost
