#include "loading.hpp"

#include <nanobind/stl/array.h>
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

TupleOf<nb::bytes, ListOf<nb::any>, ListOf<nb::any>> Loader::plan(
    const std::optional<AllowedNames>& allowed, bool opaque) {
  const Value& root = average_ ? average_->root() : reader_->root();
  const Slotted slotted =
      without_gil([&] { return to_vetted_slots(root, allowed, opaque, reader_->name()); });
  nb::list allocations;
  nb::list slots;
  slots_ = slotted.table;
  storages_.clear();
  progress_ = std::make_shared<BlobPartReader>();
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

ListOf<std::optional<Memory>> Loader::map() const {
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

ListOf<nb::str> Loader::paths() const {
  std::unordered_map<const Tensor*, std::string> texts;
  walk(average_ ? average_->root() : reader_->root(), [&](const Value& node, const KeyPath& path) {
    if (const auto* tensor = node.get_if<Tensor>()) {
      texts.emplace(tensor, path_text(path));
    }
  });
  nb::list paths;
  for (const Tensor* slot : slots_) {
    paths.append(to_text(texts[slot]));
  }
  return paths;
}

std::vector<std::uint64_t> Loader::sizes() const {
  std::vector<std::uint64_t> sizes(storages_.size());
  std::ranges::transform(storages_, sizes.begin(), &Storage::size_bytes);
  return sizes;
}

void Loader::read_into(const std::vector<std::uintptr_t>& addresses,
                       const std::vector<std::size_t>& later, std::optional<bool> is_shared) {
  std::vector<Destination> destinations;
  destinations.reserve(storages_.size());
  for (std::size_t i = 0; i < storages_.size(); ++i) {
    destinations.push_back({storages_[i], to_pointer(addresses.at(i))});
  }
  for (const std::size_t number : later) {
    destinations.at(number).is_for_later = true;
  }
  noting_damage(is_shared, [&] {
    if (average_) {
      average_->lazy_tensors().read_into(destinations);
    } else {
      reader_->read_into(destinations);
    }
  });
}

void Loader::read_parts(const std::vector<std::array<std::uint64_t, 4>>& rows,
                        std::optional<bool> is_shared) {
  std::vector<StoragePart> parts;
  parts.reserve(rows.size());
  for (const auto& [number, from, address, size_bytes] : rows) {
    parts.push_back({storages_.at(number), from, {to_pointer(address), size_bytes}});
  }
  noting_damage(is_shared, [&] { reader_->read_parts(parts, *progress_); });
}

void Loader::noting_damage(std::optional<bool> is_shared, const std::function<void()>& read) {
  const ReadSharing sharing(is_shared);
  try {
    read();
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
             return has_subtree(loader.reader().index().root, {path.c_str(), path.size()});
           })
      .def("keys",
           [](Loader& loader) {
             ListOf<nb::str> keys;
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
      .def("paths", &Loader::paths)
      .def("sizes", &Loader::sizes)
      .def("stored_bytes",
           [](Loader& loader) {
             std::uint64_t size_bytes = 0;
             for (const auto& storage : storages_in(loader.reader().root())) {
               size_bytes += storage->size_bytes;
             }
             return size_bytes;
           })
      .def("read_into", &Loader::read_into, "addresses"_a, "later"_a, "is_shared"_a.none(),
           WithoutGil())
      .def_prop_ro("reads_parts", &Loader::reads_parts)
      .def("read_parts", &Loader::read_parts, "rows"_a, "is_shared"_a.none(), WithoutGil());

  module.def("first_file_size",
             [](const Callback<nb::bytes(int, int)>& read_at, std::uint64_t size_bytes) {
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
