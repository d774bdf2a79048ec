#include <nanobind/stl/unique_ptr.h>

#include "format/pickle/slots.hpp"
#include "io/parallel_write.hpp"
#include "run/files.hpp"
#include "run/save/outcome.hpp"
#include "snapshot.hpp"
#include "value/geometry.hpp"

namespace waypost::bindings {
namespace {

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

Snapshot::Snapshot(const nb::bytes& pickle, const nb::list& rows, nb::object devices)
    : devices_(std::move(devices)) {
  std::vector<Value> table;
  table.reserve(rows.size());
  for (const nb::handle row : rows) {
    table.emplace_back(to_tensor(nb::cast<nb::tuple>(row)));
  }
  root_ = from_slots({pickle.c_str(), pickle.size()}, table, cycles_);
}

std::unique_ptr<Snapshot> Snapshot::of_plain(nb::handle value, const TorchTypes& torch,
                                             nb::list& owners, nb::handle row_of,
                                             nb::object devices) {
  std::unique_ptr<Snapshot> snapshot(new Snapshot(std::move(devices)));
  auto root = from_plain(value, torch, owners, [&](nb::handle tensor) -> std::optional<Tensor> {
    const nb::object row = row_of(tensor);
    return row.is_none() ? std::nullopt
                         : std::optional(snapshot->to_tensor(nb::cast<nb::tuple>(row)));
  });
  if (!root) {
    return nullptr;
  }
  snapshot->root_ = *std::move(root);
  return snapshot;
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

nb::list Snapshot::request_rows(const Buffer& buffer, std::span<const FeedRequest> requests) const {
  nb::list rows;
  for (const FeedRequest& request : requests) {
    const Tensor& source = request.part->source;
    rows.append(nb::make_tuple(remote_numbers_.at(source.storage.get()), item_size(source.dtype),
                               source.shape, source.strides, source.offset, request.from,
                               request.into.data() - buffer.bytes().data(), request.into.size()));
  }
  return rows;
}

void Snapshot::feed(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests) {
  const nb::gil_scoped_acquire gil;
  devices_.attr("feed")(Memory{buffer, buffer->bytes()}, request_rows(*buffer, requests));
}

void Snapshot::start_feeding(const std::shared_ptr<Buffer>& buffer,
                             std::span<const FeedRequest> requests,
                             const std::shared_ptr<Arrival>& arrival) {
  const nb::gil_scoped_acquire gil;
  devices_.attr("start_feeding")(Memory{buffer, buffer->bytes()}, request_rows(*buffer, requests),
                                 arrival);
}

std::shared_ptr<Buffer> Snapshot::ring(std::uint64_t size_bytes) {
  const nb::gil_scoped_acquire gil;
  return std::static_pointer_cast<Buffer>(
      nb::cast<Memory>(devices_.attr("ring")(size_bytes)).owner);
}

std::string Snapshot::describe_breach(
    const std::set<std::pair<std::size_t, std::uint64_t>>& changed) const {
  return waypost::describe_breach(root_, [&](const Tensor& tensor) {
    const auto number = remote_numbers_.find(tensor.storage.get());
    const auto offset = static_cast<std::uint64_t>(tensor.offset) * item_size(tensor.dtype);
    return number != remote_numbers_.end() && changed.contains({number->second, offset});
  });
}

void bind_saving(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<const nb::bytes&, const nb::list&, nb::object>(), "pickle"_a, "rows"_a,
           "devices"_a)
      .def_static(
          "of_plain",
          [](nb::handle value, nb::dict roles, nb::dict codes, nb::object layout, nb::list owners,
             const Callback<nb::any(nb::any)>& row_of, nb::object devices) {
            const TorchTypes torch{std::move(roles), std::move(codes), std::move(layout)};
            auto snapshot = Snapshot::of_plain(value, torch, owners, row_of, std::move(devices));
            return snapshot ? std::optional(std::move(snapshot)) : std::nullopt;
          },
          "value"_a.none(), "roles"_a, "codes"_a, "layout"_a.none(), "owners"_a, "row_of"_a,
          "devices"_a)
      .def("suspects",
           [](const Snapshot& snapshot, const AllowedNames& allowed) {
             ListOf<TupleOf<nb::str, nb::str>> suspects;
             for (const Suspect& suspect : vet(snapshot.root(), allowed).suspects) {
               suspects.append(nb::make_tuple(to_text(suspect.name), to_text(suspect.key)));
             }
             return suspects;
           })
      .def("way_to_allow",
           [](const Snapshot& snapshot) { return to_text(way_to_allow(snapshot.root())); });
  nb::class_<Arrival>(module, "Arrival")
      .def("advance", &Arrival::advance)
      .def("finish", &Arrival::finish)
      .def("fail", &Arrival::fail<Error>)
      .def("fail_by_name", [](Arrival& arrival, const Snapshot& snapshot,
                              const std::set<std::pair<std::size_t, std::uint64_t>>& changed) {
        arrival.fail<UsageError>(snapshot.describe_breach(changed));
      });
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
      [](Snapshot& snapshot, const Callback<void(nb::bytes)>& write) {
        CallbackSink sink(write);
        Plan plan = plan_torch_file({snapshot.root()});
        stream(plan, sink, &snapshot);
      },
      WithoutGil());
  module.def("finish_all_saves", detail::finish_all_saves, WithoutGil());
}

}  // namespace waypost::bindings
