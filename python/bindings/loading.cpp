#include "loading.hpp"

#include <nanobind/stl/tuple.h>

#include "format/pickle/writer.hpp"
#include "format/torch/stream.hpp"
#include "io/parallel_read.hpp"
#include "ops/averaging.hpp"
#include "ops/tree.hpp"
#include "run/files.hpp"
#include "run/info.hpp"
#include "value/walk.hpp"

namespace waypost::bindings {
namespace {

nb::object to_tuple(const Tensor::Shape& shape) {
  nb::list sizes;
  for (const std::int64_t size : shape) {
    sizes.append(size);
  }
  return nb::steal(PyList_AsTuple(sizes.ptr()));
}

nb::tuple allocation_row(const Tensor& first_use) {
  const Storage& storage = *first_use.storage;
  const bool whole = is_whole_storage(first_use);
  return nb::make_tuple(static_cast<int>(whole ? first_use.dtype : DType::UInt8),
                        whole ? to_tuple(first_use.shape) : nb::make_tuple(storage.size_bytes),
                        first_use.role == Tensor::Role::NumPy,
                        storage.device == "cpu" ? nb::none() : nb::object(to_text(storage.device)));
}

nb::tuple view_row(const Tensor& tensor, std::size_t storage) {
  return nb::make_tuple(storage, static_cast<int>(tensor.dtype), to_tuple(tensor.shape),
                        to_tuple(tensor.strides), tensor.element_count() == 0 ? 0 : tensor.offset,
                        static_cast<int>(tensor.role), tensor.requires_grad, tensor.conjugated,
                        tensor.negated);
}

// Reads through a Python function of an offset and a size, on the thread that holds the GIL.
class CallbackSource final : public Source {
 public:
  CallbackSource(nb::handle read_at, std::uint64_t size_bytes)
      : read_at_(read_at), size_bytes_(size_bytes) {}

  std::uint64_t size() const override { return size_bytes_; }

  void read(std::uint64_t offset, std::span<std::byte> into, Cache cache) const override {
    const auto bytes = nb::cast<nb::bytes>(read_at_(offset, into.size()));
    memory_source(bytes_of({bytes.c_str(), bytes.size()}))->read(0, into, cache);
  }

 private:
  nb::handle read_at_;
  std::uint64_t size_bytes_;
};

}  // namespace

Loader::Loader(std::shared_ptr<Average> average)
    : average_(std::move(average)), reader_(average_, &average_->newest().reader()) {}

nb::tuple Loader::plan(const std::optional<AllowedNames>& allowed, bool opaque) {
  const Value& root = average_ ? average_->root() : reader_->root();
  const Slotted slotted =
      without_gil([&] { return to_vetted_slots(root, allowed, opaque, reader_->name()); });
  nb::list allocations;
  nb::list slots;
  storages_.clear();
  for (std::size_t slot = 0; slot < slotted.table.size(); ++slot) {
    const Tensor& tensor = *slotted.table[slot];
    const std::size_t number = slotted.storage_numbers[slot];
    const bool first_use = number == storages_.size();
    if (first_use) {
      storages_.push_back(tensor.storage.get());
      allocations.append(allocation_row(tensor));
    }
    slots.append(first_use && is_whole_storage(tensor) ? nb::cast(number)
                                                       : nb::object(view_row(tensor, number)));
  }
  return nb::make_tuple(nb::bytes(slotted.pickle.data(), slotted.pickle.size()), allocations,
                        slots);
}

nb::list Loader::map() const {
  nb::list mapped;
  const auto starts = reader_->map(storages_);
  for (std::size_t i = 0; i < starts.size(); ++i) {
    if (starts[i]) {
      mapped.append(Memory{starts[i], {starts[i].get(), storages_[i]->size_bytes}});
    } else {
      mapped.append(nb::none());
    }
  }
  return mapped;
}

void Loader::read_into(const std::vector<std::uintptr_t>& addresses,
                       std::optional<bool> is_shared) {
  const ReadSharing sharing(is_shared);
  std::vector<Destination> destinations;
  destinations.reserve(storages_.size());
  for (std::size_t i = 0; i < storages_.size(); ++i) {
    destinations.push_back({storages_[i], to_pointer(addresses.at(i))});
  }
  try {
    if (average_) {
      average_->lazy_tensors().read_into(destinations);
    } else {
      reader_->read_into(destinations);
    }
  } catch (const DamagedFile&) {
    damage_ = std::current_exception();
    throw;
  }
}

void Loader::rethrow_damage() const {
  if (damage_) {
    std::rethrow_exception(damage_);
  }
}

void bind_loading(nb::module_& module) {
  nb::class_<Loader>(module, "Loader")
      .def_static(
          "from_path",
          [](const Path& path, bool verify, std::optional<std::vector<std::string>> keys) {
            return Loader(open_to_load(path, {std::move(keys), verify}));
          },
          "path"_a, "verify"_a, "keys"_a = nb::none(), WithoutGil())
      .def_static("from_bytes",
                  [](const nb::bytes& bytes, const std::string& name, bool verify) {
                    const auto source = memory_source(bytes_of({bytes.c_str(), bytes.size()}));
                    return Loader(Reader(source, name, check_if(verify)), bytes);
                  })
      .def_static(
          "from_average",
          [](const std::vector<Path>& paths, const std::optional<std::string>& key,
             bool keep_rest) {
            return destroyed_without_gil(Loader(std::make_shared<Average>(
                real_file_system(), paths, key, AverageOptions{keep_rest})));
          },
          "paths"_a, "key"_a.none(), "keep_rest"_a, WithoutGil())
      .def_prop_ro("name", [](Loader& loader) { return to_text(loader.reader().name()); })
      .def_prop_ro("notes", [](Loader& loader) { return to_text(loader.reader().index().notes); })
      .def("pickled_info",
           [](Loader& loader) {
             return bytes_from(plain_pickle(read_info(loader.reader().index())));
           })
      .def("has",
           [](Loader& loader, const nb::bytes& path) {
             return has_subtree(loader.reader().root(), {path.c_str(), path.size()});
           })
      .def("keys",
           [](Loader& loader) {
             nb::list keys;
             if (const auto* entries = loader.reader().index().root.get_if<Dict>()) {
               for (const std::string& key : key_texts(*entries)) {
                 keys.append(to_text(key));
               }
             }
             return keys;
           })
      .def("select", [](Loader& loader,
                        const std::vector<std::string>& keys) { loader.reader().select(keys); })
      .def("assume_big_endian", [](Loader& loader) { loader.reader().assume_big_endian(); })
      .def("plan", &Loader::plan, "allowed"_a.none(), "opaque"_a)
      .def("map", &Loader::map)
      .def("read_into", &Loader::read_into, "addresses"_a, "is_shared"_a.none(), WithoutGil());

  module.def("first_file_size", [](nb::handle read_at, std::uint64_t size_bytes) {
    return first_file_size(CallbackSource(read_at, size_bytes));
  });
  module.def("is_safe_name", [](std::string in_module, std::string name) {
    return is_safe_name({std::move(in_module), std::move(name)});
  });
  module.def(
      "verify",
      [](const Path& path) {
        const Report report = verify(path);
        return std::tuple(report.checksummed, report.problems, report.foreign);
      },
      WithoutGil());
}

}  // namespace waypost::bindings
