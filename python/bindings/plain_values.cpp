#include "plain_values.hpp"

#include <unordered_map>

#include "value/geometry.hpp"

namespace waypost::bindings {
namespace {

struct NotPlain : std::exception {};

nb::object checked(PyObject* result) {
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

// The name of an attribute. Python finds an interned one fastest.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(checked(PyUnicode_InternFromString(name))) {}

  nb::object of(nb::handle owner) const { return nb::getattr(owner, name_); }
  nb::object call(nb::handle owner) const { return owner.attr(name_)(); }

 private:
  nb::object name_;
};

class PlainReader {
 public:
  PlainReader(const TorchTypes& torch, nb::list& owners,
              const std::function<std::optional<Tensor>(nb::handle)>& describe)
      : torch_(torch), owners_(owners), describe_(describe) {}

  // The caller holds a reference of its own to `object`.
  Value read(const nb::object& object) {
    if (auto scalar = to_scalar(object)) {
      return *std::move(scalar);
    }
    // With only that reference and its container's, the object cannot be met again.
    if (Py_REFCNT(object.ptr()) <= 2) {
      return read_node(object);
    }
    if (const auto known = shared_.find(object.ptr()); known != shared_.end()) {
      return known->second.second;
    }
    Value node = read_node(object);
    shared_.try_emplace(object.ptr(), object, node);
    return node;
  }

 private:
  // A cycle ends here too, and is left to the pickler.
  static constexpr std::size_t kDeepest = 64;

  Value read_node(const nb::object& object) {
    if (PyUnicode_CheckExact(object.ptr())) {
      std::string text;
      return nb::try_cast(object, text) ? Value(std::move(text)) : throw NotPlain();
    }
    if (PyObject* role = PyDict_GetItem(torch_.roles.ptr(), object.type().ptr())) {
      auto tensor = in_host_memory(object, role);
      tensor = tensor ? std::move(tensor) : describe_(object);
      return tensor ? Value(*std::move(tensor)) : throw NotPlain();
    }
    if (++depth_ > kDeepest) {
      throw NotPlain();
    }
    Value container = read_container(object);
    --depth_;
    return container;
  }

  Value read_container(const nb::object& object) {
    if (PyList_CheckExact(object.ptr())) {
      return List{read_items(object)};
    }
    if (PyTuple_CheckExact(object.ptr())) {
      return Tuple{read_items(object)};
    }
    if (PyDict_CheckExact(object.ptr()) || object.type().is(ordered_dict_)) {
      return read_dict(object);
    }
    throw NotPlain();
  }

  std::vector<Value> read_items(nb::handle sequence) {
    std::vector<Value> items;
    items.reserve(nb::len(sequence));
    const nb::object iterator = nb::iter(sequence);
    while (const nb::object item = next(iterator)) {
      items.push_back(read(item));
    }
    return items;
  }

  Dict read_dict(nb::handle object) {
    Dict dict;
    dict.entries.reserve(nb::len(object));
    const nb::object iterator = nb::iter(object);
    while (const nb::object key = next(iterator)) {
      Value name = read(key);
      if (name.kind() > Kind::String) {
        throw NotPlain();
      }
      dict.entries.emplace_back(std::move(name),
                                read(checked(PyObject_GetItem(object.ptr(), key.ptr()))));
    }
    dict.ordered = !PyDict_CheckExact(object.ptr());
    if (dict.ordered) {
      const nb::object attributes = attributes_.of(object);
      dict.attributes = nb::len(attributes) == 0 ? Value() : read_dict(attributes);
    }
    return dict;
  }

  // Null at the end.
  static nb::object next(nb::handle iterator) {
    PyObject* item = PyIter_Next(iterator.ptr());
    return item == nullptr && PyErr_Occurred() == nullptr ? nb::object() : checked(item);
  }

  std::optional<Tensor> in_host_memory(nb::handle object, nb::handle role) {
    const nb::handle code = PyDict_GetItem(torch_.codes.ptr(), dtype_.of(object).ptr());
    if (!code || !is_cpu_.of(object).is(Py_True) || !layout_.of(object).is(torch_.layout) ||
        is_nested_.of(object).is(Py_True) || is_neg_.call(object).is(Py_True) ||
        nb::len(attributes_.of(object)) != 0) {
      return std::nullopt;
    }
    Tensor tensor;
    tensor.dtype = static_cast<DType>(nb::cast<std::uint8_t>(code));
    tensor.shape = to_shape(shape_.of(object));
    tensor.strides = to_shape(stride_.call(object));
    tensor.role = static_cast<Tensor::Role>(nb::cast<std::uint8_t>(role));
    tensor.requires_grad = requires_grad_.of(object).is(Py_True);
    tensor.storage = std::make_shared<Storage>();
    tensor.storage->data = to_pointer(nb::cast<std::uintptr_t>(data_ptr_.call(object)));
    tensor.storage->size_bytes = span_bytes(tensor);

    const nb::object storage = untyped_storage_.call(object);
    const std::uint64_t end =
        nb::cast<std::uint64_t>(storage_offset_.call(object)) * item_size(tensor.dtype) +
        tensor.storage->size_bytes;
    if (tensor.storage->data == nullptr || end > nb::cast<std::uint64_t>(nbytes_.call(storage))) {
      return std::nullopt;
    }
    owners_.append(storage);
    return tensor;
  }

  const TorchTypes& torch_;
  nb::list& owners_;
  const std::function<std::optional<Tensor>(nb::handle)>& describe_;
  const nb::object ordered_dict_ = nb::module_::import_("collections").attr("OrderedDict");
  const Attribute attributes_{"__dict__"}, data_ptr_{"data_ptr"}, dtype_{"dtype"},
      is_cpu_{"is_cpu"}, is_neg_{"is_neg"}, is_nested_{"is_nested"}, layout_{"layout"},
      nbytes_{"nbytes"}, requires_grad_{"requires_grad"}, shape_{"shape"},
      storage_offset_{"storage_offset"}, stride_{"stride"}, untyped_storage_{"untyped_storage"};
  // Holding each object keeps its address from being reused.
  std::unordered_map<PyObject*, std::pair<nb::object, Value>> shared_;
  std::size_t depth_ = 0;
};

}  // namespace

std::optional<Value> to_scalar(nb::handle value) {
  std::int64_t integer = 0;
  if (value.is_none()) {
    return Value();
  }
  if (PyBool_Check(value.ptr())) {
    return value.ptr() == Py_True;
  }
  if (PyFloat_CheckExact(value.ptr())) {
    return PyFloat_AsDouble(value.ptr());
  }
  if (PyLong_CheckExact(value.ptr()) && nb::try_cast(value, integer)) {
    return integer;
  }
  return std::nullopt;
}

Tensor::Shape to_shape(nb::handle sizes) {
  const auto tuple = nb::cast<nb::tuple>(sizes);
  Tensor::Shape shape(tuple.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    shape[d] = nb::cast<std::int64_t>(tuple[d]);
  }
  return shape;
}

std::optional<Value> from_plain(nb::handle value, const TorchTypes& torch, nb::list& owners,
                                const std::function<std::optional<Tensor>(nb::handle)>& describe) {
  try {
    return PlainReader(torch, owners, describe).read(nb::borrow(value));
  } catch (const NotPlain&) {
    return std::nullopt;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
    return std::nullopt;  // The pickler meets the same error, and names the place.
  }
}

}  // namespace waypost::bindings
