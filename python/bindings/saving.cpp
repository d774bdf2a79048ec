
#include "format/pickle/slots.hpp"
#include "io/parallel_write.hpp"
#include "run/files.hpp"
#include "run/save/outcome.hpp"
#include "snapshot.hpp"
#include "value/geometry.hpp"

namespace waypost::bindings {
namespace {

Tensor::Shape to_shape(nb::handle sizes) {
  const auto tuple = nb::cast<nb::tuple>(sizes);
  Tensor::Shape shape(tuple.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    shape[d] = nb::cast<std::int64_t>(tuple[d]);
  }
  return shape;
}

class CallbackSink final : public Sink {
 public:
  explicit CallbackSink(nb::handle write) : write_(write) {}

  bool is_concurrent() const override { return false; }
  void prepare(std::uint64_t /*total_bytes*/) override {}

  // A copy, because the callee may keep what it is given.
  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    const nb::gil_scoped_acquire gil;
    write_(nb::bytes(bytes.data(), bytes.size()));
  }

 private:
  nb::handle write_;
};

}  // namespace

Snapshot::Snapshot(const nb::bytes& pickle, const nb::list& rows, nb::object feed)
    : feed_(std::move(feed)) {
  std::vector<Value> table;
  table.reserve(rows.size());
  for (const nb::handle row : rows) {
    table.emplace_back(to_tensor(nb::cast<nb::tuple>(row)));
  }
  root_ = from_slots({pickle.c_str(), pickle.size()}, table, cycles_);
}

Tensor Snapshot::to_tensor(const nb::tuple& row) {
  Tensor tensor;
  tensor.dtype = static_cast<DType>(nb::cast<std::uint8_t>(row[1]));
  tensor.shape = to_shape(row[2]);
  tensor.strides = to_shape(row[3]);
  tensor.role = static_cast<Tensor::Role>(nb::cast<std::uint8_t>(row[4]));
  tensor.requires_grad = nb::cast<bool>(row[5]);
  if (!nb::isinstance<nb::tuple>(row[0])) {
    tensor.storage = std::make_shared<Storage>();
    tensor.storage->data = to_pointer(nb::cast<std::uintptr_t>(row[0]));
    tensor.storage->size_bytes =
        tensor.role == Tensor::Role::Storage ? tensor.size_bytes() : span_bytes(tensor);
    return tensor;
  }
  const auto place = nb::cast<nb::tuple>(row[0]);
  const auto number = nb::cast<std::size_t>(place[0]);
  std::shared_ptr<Storage>& storage = remote_storages_[number];
  if (!storage) {
    storage = std::make_shared<Storage>(
        Storage{nullptr, nb::cast<std::uint64_t>(place[2]), nb::cast<std::string>(place[3]), {}});
    remote_numbers_[storage.get()] = number;
  }
  tensor.storage = storage;
  tensor.offset = nb::cast<std::int64_t>(place[1]);
  return tensor;
}

void Snapshot::feed(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests) {
  const nb::gil_scoped_acquire gil;
  nb::list rows;
  for (const FeedRequest& request : requests) {
    const Tensor& source = request.part->source;
    rows.append(nb::make_tuple(remote_numbers_.at(source.storage.get()), item_size(source.dtype),
                               source.shape, source.strides, source.offset, request.from,
                               request.into.data() - buffer->bytes().data(), request.into.size()));
  }
  feed_(Memory{buffer, buffer->bytes()}, rows);
}

void bind_saving(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<const nb::bytes&, const nb::list&, nb::object>(), "pickle"_a, "rows"_a,
           "feed"_a)
      .def("suspects",
           [](const Snapshot& snapshot, const AllowedNames& allowed) {
             nb::list suspects;
             for (const Suspect& suspect : vet(snapshot.root(), allowed).suspects) {
               suspects.append(nb::make_tuple(to_text(suspect.name), to_text(suspect.key)));
             }
             return suspects;
           })
      .def("way_to_allow",
           [](const Snapshot& snapshot) { return to_text(way_to_allow(snapshot.root())); });
  bind_pending<Path>(module, "PendingFile");

  module.def(
      "save",
      [](Snapshot& snapshot, const Path& path) {
        save_file(real_file_system(), snapshot.root(), path, &snapshot);
      },
      WithoutGil());
  module.def(
      "save_async",
      [](Snapshot& snapshot, const Path& path) {
        return save_file_async(real_file_system(), snapshot.root(), path, &snapshot);
      },
      WithoutGil());
  module.def(
      "save_through",
      [](Snapshot& snapshot, nb::handle write) {
        CallbackSink sink(write);
        Plan plan = plan_torch_file({snapshot.root()});
        stream(plan, sink, &snapshot);
      },
      WithoutGil());
  module.def("finish_all_saves", detail::finish_all_saves, WithoutGil());
}

}  // namespace waypost::bindings
