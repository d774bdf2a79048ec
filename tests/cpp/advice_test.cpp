// Follows the advice that only a C++ program can get.
#include "support.hpp"

namespace waypost {
namespace {

using Advice = FolderTest;

TEST_F(Advice, AValueWithoutTensorsIsReadWithGet) {
  SharedStore store;
  store.set("count", 3);
  EXPECT_MENTIONS(message_of<Error>([&] { store.pull("count", 0); }), "use get");
  EXPECT_EQ(store.get("count").value().as_int(), 3);
}

TEST_F(Advice, ATensorIsSavedOnceItsStorageHasAnAddress) {
  const Tensor tensor = Tensor::view(nullptr, DType::Float32, {2});
  EXPECT_MENTIONS(message_of<Error>([&] { save(tensor, root_ / "a.pt"); }),
                  "give its storage an address");
  std::vector<float> values = {1, 2};
  tensor.storage->data = reinterpret_cast<std::byte*>(values.data());
  save(tensor, root_ / "a.pt");
  EXPECT_EQ(floats(load(root_ / "a.pt")), values);
}

TEST_F(Advice, ANewObjectIsSkipped) {
  waypost::Run run(root_);
  std::int64_t old_count = 0;
  run.track(
      "old", [] { return Value(7); }, [&](const Value& saved) { old_count = saved.as_int(); });
  run.save(1).wait();
  run.track(
      "new", [] { return Value(0); }, [](const Value& /*saved*/) { FAIL(); });
  EXPECT_MENTIONS(message_of<Error>([&] { run.resume(); }), "Name what is new in `skip`");
  run.resume(Which::Latest, {.skip = {"new"}});
  EXPECT_EQ(old_count, 7);
}

}  // namespace
}  // namespace waypost
