// The shared store. Calls that copy no tensor keep the GIL, since giving it up costs more.
#include "stores.hpp"

#include <array>
#include <cstdlib>

#include "snapshot.hpp"
#include "store/state.hpp"
#include "value/messages.hpp"

namespace waypost::bindings {
namespace {

using shm::Store;

// Guarded by the GIL. Python does not destroy every object at exit.
auto* const open_stores = new std::vector<std::weak_ptr<Store>>;

void close_open_stores() {
  for (const auto& each : std::exchange(*open_stores, {})) {
    if (const auto store = each.lock()) {
      store->close();
    }
  }
}

std::shared_ptr<Store> closed_at_exit(std::shared_ptr<Store> store) {
  std::erase_if(*open_stores, [](const auto& each) { return each.expired(); });
  open_stores->push_back(store);
  return destroyed_without_gil(std::move(store));
}

void bind_store_writes(nb::class_<Store>& type) {
  type.def(
          "set_scalar",
          [](Store& store, nb::handle key, nb::handle value) {
            const std::array fields{Store::Field{to_key(key), to_scalar(value)}};
            if (fields[0].value) {
              store.write(fields, nullptr);
            }
            return fields[0].value.has_value();
          },
          "key"_a.none(), "value"_a.none())
      .def(
          "append_scalar",
          [](Store& store, nb::handle key, nb::handle t, nb::handle value) {
            const std::string name = to_key(key);
            const auto time = to_scalar(t);
            const auto scalar = to_scalar(value);
            if (time && scalar) {
              store.write(std::array{Store::Field{name, {}, {{*time, *scalar}}}}, nullptr);
            }
            return time && scalar;
          },
          "key"_a.none(), "t"_a.none(), "value"_a.none())
      .def(
          "update",
          [](Store& store, Snapshot& values) {
            store.write(shm::to_fields(values.root().as<Dict>()), &values);
          },
          WithoutGil())
      .def(
          "replace",
          [](Store& store, const std::string& key, std::uint64_t version, Snapshot& value) {
            return store.replace({key, value.root()}, version, &value);
          },
          WithoutGil())
      .def(
          "append",
          [](Store& store, const std::string& key, Snapshot& point) {
            const auto& pair = point.root().as<Tuple>().items;
            store.write(std::array{Store::Field{key, {}, {{pair.at(0), pair.at(1)}}}}, &point);
          },
          WithoutGil())
      .def(
          "load_state",
          [](Store& store, Snapshot& state) {
            store.write(shm::from_state_dict(state.root()), &state, true);
          },
          WithoutGil())
      .def(
          "increment",
          [](Store& store, nb::handle key, nb::handle delta) {
            const Value step = to_scalar(delta).value_or(BigInt());
            return from_value(store.increment(to_key(key), step), store.name());
          },
          "key"_a.none(), "delta"_a)
      .def(
          "erase", [](Store& store, nb::handle key) { return store.erase(to_key(key)); },
          "key"_a.none());
}

void bind_store_reads(nb::class_<Store>& type) {
  type.def(
          "view",
          [](Store& store, nb::handle key, nb::handle absent) -> Any {
            std::optional<Value> value = store.view(to_key(key));
            return value ? from_value(std::move(*value), store.name()) : Any(nb::borrow(absent));
          },
          "key"_a.none(), "absent"_a.none())
      .def("view_with_version",
           [](Store& store,
              const std::string& key) -> std::optional<std::pair<Loader, std::uint64_t>> {
             const auto found = store.read_one(key, Store::Parts::Values);
             if (found.empty()) {
               return std::nullopt;
             }
             return std::pair(loader_of(*found[0].value, store.name()), found[0].version);
           })
      .def("view_many",
           [](Store& store, const std::vector<std::string>& keys) {
             return loader_of(to_value_dict(store.read(&keys, Store::Parts::Values)), store.name());
           })
      .def(
          "series",
          [](Store& store, nb::handle key) {
            return loader_of(to_series(store.read_one(to_key(key), Store::Parts::Points)),
                             store.name());
          },
          "key"_a.none())
      .def("state",
           [](Store& store) {
             return loader_of(to_state_dict(store.read(nullptr, Store::Parts::Both)), store.name());
           })
      .def(
          "contains", [](Store& store, nb::handle key) { return store.contains(to_key(key)); },
          "key"_a.none())
      .def("keys", [](Store& store) { return store.keys(Store::Parts::Values); })
      .def("series_keys", [](Store& store) { return store.keys(Store::Parts::Points); })
      .def(
          "version", [](Store& store, nb::handle key) { return store.version(to_key(key)); },
          "key"_a.none())
      .def(
          "wait",
          [](Store& store, nb::handle key, std::uint64_t newer_than,
             std::optional<double> timeout_s) {
            const std::string name = to_key(key);
            const Unlocked unlocked;
            return store.wait(name, newer_than, to_seconds(timeout_s));
          },
          "key"_a.none(), "newer_than"_a, "timeout_s"_a.none());
}

}  // namespace

std::string to_key(nb::handle key) {
  std::string text;
  if (!nb::isinstance<nb::str>(key) || !nb::try_cast(key, text)) {
    throw nb::type_error(
        compose("a store's keys are strings, and {} is none", nb::repr(key).c_str()).c_str());
  }
  return text;
}

Loader loader_of(Value value, const std::string& store) {
  return Loader(Reader(std::move(value), "the store " + quote(store)));
}

Any from_value(Value value, const std::string& store) {
  switch (value.kind()) {
    case Kind::None:
      return nb::none();
    case Kind::Bool:
      return nb::bool_(value.as_bool());
    case Kind::Int:
      return nb::int_(value.as_int());
    case Kind::Float:
      return nb::float_(value.as_float());
    default:
      return nb::cast(loader_of(std::move(value), store));
  }
}

void bind_stores(nb::module_& module) {
  std::atexit(close_open_stores);
  nb::class_<Store> type(module, "Store");
  type.def_static(
          "create",
          [](const std::optional<std::string>& name) {
            return closed_at_exit(Store::create(name));
          },
          "name"_a.none())
      .def_static("join", [](const std::string& name) { return closed_at_exit(Store::join(name)); })
      .def_static("close_all", close_open_stores)
      .def_prop_ro("name", &Store::name)
      .def_prop_ro("folder", &Store::folder)
      .def("close", &Store::close, WithoutGil());
  bind_store_writes(type);
  bind_store_reads(type);
  bind_rows(module, type);
}

}  // namespace waypost::bindings
