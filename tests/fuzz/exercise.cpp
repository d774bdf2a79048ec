#include "exercise.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "format/pickle/slots.hpp"
#include "format/reader.hpp"
#include "format/torch/writer.hpp"
#include "io/parallel_write.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"

namespace waypost {
namespace {

struct StringSink final : Sink {
  bool is_concurrent() const override { return false; }
  void prepare(std::uint64_t /*total_bytes*/) override {}
  void write(std::uint64_t /*offset*/, std::span<const std::byte> more) override {
    bytes.append(reinterpret_cast<const char*>(more.data()), more.size());
  }

  std::string bytes;
};

}  // namespace

void exercise(const Value& root) {
  for (const Tensor* tensor : to_slots(root, vet(root, {}).nodes).table) {
    if (tensor->data() != nullptr && values_per_item(tensor->dtype) == 1) {
      // The last elements, which are the ones that a wrong bound would put outside the storage.
      std::vector<std::byte> end(std::min<std::uint64_t>(tensor->size_bytes(), 256));
      gather(*tensor, tensor->size_bytes() - end.size(), end);
    }
  }
}

void check_round_trip(const Value& root) {
  Plan plan = plan_torch_file({root});
  if (plan.size > (1U << 20U)) {
    return;
  }
  StringSink sink;
  stream(plan, sink, nullptr);
  try {
    Reader(memory_source(bytes_of(sink.bytes)), "the copy", Check::WholeFile).load();
  } catch (const DamagedError& error) {
    std::fprintf(stderr, "%s\n", error.what());
    std::abort();
  }
}

}  // namespace waypost
