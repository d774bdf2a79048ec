// A store's fields on their way between machines.
//
// A row is `(key, [value] or [], [(t, value), ...], version)`. Packing leaves scalars as they are,
// and turns any other value into the packed form of a Payload. The store that orders the
// writes keeps those bytes unopened, so it needs none of the writer's classes or frameworks.
#include <nanobind/ndarray.h>

#include <array>

#include "snapshot.hpp"
#include "store/payload.hpp"
#include "store/state.hpp"
#include "stores.hpp"

namespace waypost::bindings {
namespace {

using Field = shm::Store::Field;
using Rows = ListOf<TupleOf<nb::str, ListOf<nb::any>, ListOf<TupleOf<nb::any, nb::any>>, int>>;

template <class Convert>
Rows to_rows(std::span<const Field> fields, const Convert& convert) {
  nb::list rows;
  for (const Field& field : fields) {
    nb::list value;
    nb::list points;
    if (field.value) {
      value.append(convert(*field.value));
    }
    for (const auto& [time, each] : field.points) {
      points.append(nb::make_tuple(convert(time), convert(each)));
    }
    rows.append(nb::make_tuple(field.key, value, points, field.version));
  }
  return rows;
}

template <class Convert>
std::vector<Field> from_rows(const Rows& rows, const Convert& convert) {
  std::vector<Field> fields;
  for (const nb::handle row : rows) {
    Field& field = fields.emplace_back(Field{to_key(row[0])});
    for (const nb::handle value : nb::cast<nb::list>(row[1])) {
      field.value = convert(value);
    }
    for (const nb::handle point : nb::cast<nb::list>(row[2])) {
      field.points.emplace_back(convert(point[0]), convert(point[1]));
    }
    field.version = nb::cast<std::uint64_t>(row[3]);
  }
  return fields;
}

nb::object pack_value(const Value& value, Snapshot& feeder) {
  shm::Payload payload(value);
  const std::uint64_t size_bytes = payload.size_bytes();
  if (size_bytes == 0) {
    return from_value(value, {});
  }
  nb::object packed =
      nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size_bytes + 1)));
  if (!packed.is_valid()) {
    throw nb::python_error();
  }
  const auto memory =
      std::as_writable_bytes(std::span(PyBytes_AsString(packed.ptr()), size_bytes + 1));
  without_gil([&] { std::move(payload).pack_into(memory, &feeder); });
  return packed;
}

Rows pack_fields(std::span<const Field> fields, Snapshot& feeder) {
  return to_rows(fields, [&](const Value& value) { return pack_value(value, feeder); });
}

// Also takes a Loader, which is what a node's own copy of a large value gives.
Value unpack_value(nb::handle packed) {
  if (const auto scalar = to_scalar(packed)) {
    return *scalar;
  }
  if (nb::isinstance<Loader>(packed)) {
    return nb::cast<Loader&>(packed).reader().root();
  }
  const auto bytes = nb::cast<nb::bytes>(packed);
  return shm::copy_packed({bytes.c_str(), bytes.size()});
}

// Copies the tensors once, from Ray's memory to the store's.
void set_packed(shm::Store& store, const std::string& key,
                const nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig>& buffer) {
  const std::string_view packed(static_cast<const char*>(buffer.data()), buffer.nbytes());
  const Unlocked unlocked;
  store.write(std::array{Field{key, shm::view_packed(packed)}}, nullptr);
}

// A string stands for a large value that is held elsewhere.
Value to_unopened(nb::handle packed) {
  if (const auto scalar = to_scalar(packed)) {
    return *scalar;
  }
  if (nb::isinstance<nb::str>(packed)) {
    return nb::cast<std::string>(packed);
  }
  const auto bytes = nb::cast<nb::bytes>(packed);
  return Bytes{{bytes.c_str(), bytes.size()}};
}

nb::object from_unopened(const Value& value) {
  if (const auto* bytes = value.get_if<Bytes>()) {
    return nb::bytes(bytes->data.data(), bytes->data.size());
  }
  return value.kind() == Kind::String ? Any(nb::cast(value.as_string())) : from_value(value, {});
}

void bind_packing(nb::module_& module) {
  module
      .def("pack_values",
           [](Snapshot& values) {
             return pack_fields(shm::to_fields(values.root().as<Dict>()), values);
           })
      .def(
          "pack_point",
          [](nb::handle key, Snapshot& point) {
            const auto& pair = point.root().as<Tuple>().items;
            return pack_fields(std::array{Field{to_key(key), {}, {{pair.at(0), pair.at(1)}}}},
                               point);
          },
          "key"_a.none(), "point"_a)
      .def("pack_state",
           [](Snapshot& state) { return pack_fields(shm::from_state_dict(state.root()), state); });
}

void bind_unpacking(nb::module_& module) {
  module
      .def(
          "unpack_value",
          [](nb::handle packed, const std::string& store) {
            return loader_of(unpack_value(packed), store);
          },
          "packed"_a.none(), "store"_a)
      .def("unpack_values",
           [](const Rows& rows, const std::string& store) {
             return loader_of(to_value_dict(from_rows(rows, unpack_value)), store);
           })
      .def("unpack_series",
           [](const Rows& rows, const std::string& store) {
             return loader_of(to_series(from_rows(rows, unpack_value)), store);
           })
      .def("unpack_state", [](const Rows& rows, const std::string& store) {
        return loader_of(to_state_dict(from_rows(rows, unpack_value)), store);
      });
}

}  // namespace

void bind_rows(nb::module_& module, nb::class_<shm::Store>& type) {
  using Parts = shm::Store::Parts;
  bind_packing(module);
  bind_unpacking(module);
  type.def("set_packed", set_packed,
           nb::sig("def set_packed(self, key: str, packed: memoryview, /) -> None"))
      .def("write_rows",
           [](shm::Store& store, const Rows& rows, bool clearing) {
             store.write(from_rows(rows, to_unopened), nullptr, clearing);
           })
      .def(
          "read_rows",
          [](shm::Store& store, nb::handle wanted, bool values, bool points) {
            std::vector<std::string> keys;
            if (!wanted.is_none()) {
              for (const nb::handle key : wanted) {
                keys.push_back(to_key(key));
              }
            }
            const Parts one_part = values ? Parts::Values : Parts::Points;
            const Parts parts = values && points ? Parts::Both : one_part;
            return to_rows(store.read(wanted.is_none() ? nullptr : &keys, parts), from_unopened);
          },
          "keys"_a.none(), "values"_a, "points"_a);
}

}  // namespace waypost::bindings
