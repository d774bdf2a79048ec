#include "format/pickle/numpy.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "format/pickle/python_values.hpp"
#include "value/geometry.hpp"
#include "value/limits.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

struct NumPyType {
  char kind;
  std::int64_t size_bytes;
  char byte_order;
};

// Positions in a dtype's state.
enum Field : std::uint8_t { kOrder = 1, kSubarray, kNames, kFields, kSize, kAlignment, kFlags };

std::optional<std::int64_t> element_count(const Value& shape) {
  const auto& sizes = shape.as<Tuple>().items;
  std::int64_t count = 1;
  for (const Value& size : sizes) {
    if (sizes.size() > kMaxDimensions || size.as_int() < 0 ||
        __builtin_mul_overflow(count, size.as_int(), &count)) {
      return std::nullopt;
    }
  }
  return count;
}

bool is_product(std::int64_t total, std::optional<std::int64_t> count, std::int64_t each) {
  std::int64_t product = 0;
  return count && !__builtin_mul_overflow(*count, each, &product) && product == total;
}

// Python 2 wrote bytes as strings.
const std::string& raw_bytes(const Value& value) {
  const Object* array = get_call(value, "builtins", "bytearray");
  const Value& inner = array != nullptr ? array->args.as<Tuple>().items.at(0) : value;
  return inner.kind() == Kind::String ? inner.as_string() : inner.as<Bytes>().data;
}

std::optional<NumPyType> read_type(const Value& value, std::size_t& budget);

bool are_fields_inside(const std::vector<Value>& state, std::int64_t size, std::size_t& budget) {
  const auto plain_size = [&](const Value& dtype) {
    const auto type = read_type(dtype, budget);
    return type && type->kind != 'O' ? type->size_bytes : -1;
  };
  if (!state[kSubarray].is_none()) {
    const auto& subarray = state[kSubarray].as<Tuple>().items;
    const std::int64_t each = plain_size(subarray.at(0));
    if (each < 0 || !is_product(size, element_count(subarray.at(1)), each)) {
      return false;
    }
  }
  if (state[kFields].is_none()) {
    return state[kNames].is_none();
  }
  const auto& fields = state[kFields].as<Dict>();
  const auto& names = state[kNames].as<Tuple>().items;
  const auto is_inside = [&](const Dict::Entry& field) {
    const auto& parts = field.second.as<Tuple>().items;
    const std::int64_t width = plain_size(parts.at(0));
    return width >= 0 && parts.at(1).as_int() >= 0 && parts[1].as_int() <= size - width;
  };
  return names.size() <= fields.entries.size() &&
         std::all_of(fields.entries.begin(), fields.entries.end(), is_inside) &&
         std::all_of(names.begin(), names.end(), [&](const Value& n) { return fields.find(n); });
}

std::optional<NumPyType> read_type(const Object& dtype, std::size_t& budget) {
  const auto& args = dtype.args.as<Tuple>().items;
  const std::string& code = args.at(0).as_string();
  const auto& state = dtype.state.as<Tuple>().items;
  std::int64_t size = -1;
  // Without the third argument, the state would be set on NumPy's own shared instance.
  const bool copied = args.size() == 3 &&
                      (args[2].kind() == Kind::Bool ? args[2].as_bool() : args[2].as_int() == 1);
  if (budget == 0 || !copied || code.size() < 2 || code.size() > 10 || state.size() <= kFlags ||
      std::string_view("biufcmMOSUV").find(code[0]) == std::string_view::npos ||
      std::from_chars(code.data() + 1, code.data() + code.size(), size).ptr !=
          code.data() + code.size() ||
      size < 0) {
    return std::nullopt;
  }
  --budget;
  const char kind = code[0];
  size *= kind == 'U' ? 4 : 1;
  constexpr std::int64_t kObjectFlags = 63;
  constexpr std::int64_t kHoldsPointers = 7;
  const std::int64_t flags = state[kFlags].as_int();
  const bool flexible = kind == 'S' || kind == 'U' || kind == 'V';
  const bool simple =
      state[kSubarray].is_none() && state[kNames].is_none() && state[kFields].is_none();
  const bool sound = (kind == 'O' ? flags == kObjectFlags : (flags & kHoldsPointers) == 0) &&
                     state[kSize].as_int() == (flexible ? size : -1) &&
                     (simple || (kind == 'V' && are_fields_inside(state, size, budget)));
  return sound ? std::optional(NumPyType{kind, size, state[kOrder].as_string().at(0)})
               : std::nullopt;
}

std::optional<NumPyType> read_type(const Value& value, std::size_t& budget) {
  const Object* dtype = get_call(value, "numpy", "dtype");
  return dtype == nullptr ? std::nullopt : read_type(*dtype, budget);
}

bool holds(const Value& data, const Value& dtype, std::optional<std::int64_t> count) {
  std::size_t budget = kMaxKeyItems;
  const auto type = read_type(dtype, budget);
  if (type && type->kind == 'O') {
    return count == static_cast<std::int64_t>(data.as<List>().items.size());
  }
  return type &&
         is_product(static_cast<std::int64_t>(raw_bytes(data).size()), count, type->size_bytes);
}

bool check(const Object& object) {
  const std::string& function = object.type.as<Global>().name;
  const auto& args = object.args.as<Tuple>().items;
  if (object.via_new || !object.items.empty() || !object.entries.empty()) {
    return false;
  }
  if (function == "dtype") {
    std::size_t budget = kMaxKeyItems;
    return read_type(object, budget).has_value();
  }
  if (function == "_reconstruct") {  // The state is (version, shape, dtype, column-major, data).
    const auto& state = object.state.as<Tuple>().items;
    return is_global(args.at(0), "numpy", "ndarray") && element_count(args.at(1)) == 0 &&
           state.size() == 5 && holds(state[4], state[2], element_count(state[1]));
  }
  if (!object.state.is_none()) {
    return false;
  }
  if (function == "scalar") {
    return args.at(1).kind() != Kind::List && holds(args[1], args[0], 1);
  }
  return args.at(0).kind() != Kind::List && holds(args[0], args.at(1), element_count(args.at(2)));
}

const Object* get_recipe(const Value& value, std::string_view function) {
  const auto* object = value.get_if<Object>();
  const auto* type = object == nullptr ? nullptr : object->type.get_if<Global>();
  const bool matches =
      type != nullptr && type->name == function &&
      (type->module.starts_with("numpy.core.") || type->module.starts_with("numpy._core."));
  return matches && object->state_setter.is_none() && is_consistent_numpy(*object) ? object
                                                                                   : nullptr;
}

// For a little-endian number type that torch has too.
std::optional<DType> number_dtype(const Value& dtype) {
  std::size_t budget = kMaxKeyItems;
  const NumPyType type = read_type(dtype, budget).value();
  const char* family = type.kind == 'i'                          ? "int"
                       : type.kind == 'u'                        ? "uint"
                       : type.kind == 'f'                        ? "float"
                       : type.kind == 'c' && type.size_bytes > 4 ? "complex"
                                                                 : "";
  if (type.byte_order == '>') {
    return std::nullopt;
  }
  return type.kind == 'b' && type.size_bytes == 1
             ? DType::Bool
             : dtype_from_name(family + std::to_string(8 * type.size_bytes));
}

std::optional<Value> make_array(const Value& data, const Value& dtype, const Value& sizes,
                                bool column_major) {
  const auto number_type = number_dtype(dtype);
  if (!number_type) {
    return std::nullopt;
  }
  Tensor tensor;
  tensor.dtype = *number_type;
  tensor.role = Tensor::Role::NumPy;
  tensor.shape = shape_in(sizes);
  tensor.strides = row_major_strides(
      column_major ? Tensor::Shape(tensor.shape.rbegin(), tensor.shape.rend()) : tensor.shape);
  if (column_major) {
    std::reverse(tensor.strides.begin(), tensor.strides.end());
  }
  const std::string& bytes = raw_bytes(data);
  tensor.storage = allocate_storage(bytes.size());
  std::memcpy(tensor.storage->data, bytes.data(), bytes.size());
  return geometry_problem(tensor) ? std::nullopt : std::optional<Value>(std::move(tensor));
}

std::optional<Value> as_array(const Value& node) {
  if (const Object* recipe = get_recipe(node, "_reconstruct")) {
    const auto& state = recipe->state.as<Tuple>().items;
    const Value& order = state[3];
    if (order.kind() == Kind::Bool || order.kind() == Kind::Int) {
      return make_array(state[4], state[2], state[1],
                        order.kind() == Kind::Bool ? order.as_bool() : order.as_int() != 0);
    }
  } else if (const Object* buffered = get_recipe(node, "_frombuffer")) {
    const auto& args = buffered->args.as<Tuple>().items;
    const std::string order = args.size() == 4 ? key_text(args[3]) : "";
    if (order == "C" || order == "F") {
      return make_array(args[0], args[1], args[2], order == "F");
    }
  }
  return std::nullopt;
}

// How older versions of torch saved XLA tensors: (array, dtype, device, requires_grad).
std::optional<Value> as_device_tensor(const Object& call, std::unordered_set<const void*>& used) {
  const auto& args = call.args.as<Tuple>().items;
  // Each has an array of its own; one that many shared would be copied again and again.
  auto array =
      args.size() == 4 && used.insert(args[0].identity()).second ? as_array(args[0]) : std::nullopt;
  if (!array) {
    return std::nullopt;
  }
  auto& tensor = array->as<Tensor>();
  tensor.role = Tensor::Role::Plain;
  if (is_global(args[1], "torch", "bfloat16") && tensor.dtype == DType::Float32) {
    // NumPy lacks bfloat16, so it was widened, and the upper halves are the values.
    tensor.dtype = DType::BFloat16;
    tensor.offset = 1;
    for (std::int64_t& stride : tensor.strides) {
      stride *= 2;
    }
    tensor = tensor.clone();
  }
  return array;
}

template <class Number>
Value number_in(const std::string& bytes) {
  Number number{};
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

}  // namespace

void lower_numpy_arrays(Value& root) {
  // Each recipe is kept, so that no other node can come to have its identity.
  std::unordered_map<const void*, std::pair<Value, std::optional<Value>>> lowered;
  std::unordered_set<const void*> used;
  const auto lower = [&](Value& child, const Value& /*key*/) {
    if (child.kind() != Kind::Object) {
      return;
    }
    const auto [known, fresh] = lowered.try_emplace(child.identity(), child, std::nullopt);
    if (fresh) {
      const Object* device = get_call(child, "torch._utils", "_rebuild_device_tensor_from_numpy");
      known->second.second = device == nullptr ? as_array(child) : as_device_tensor(*device, used);
    }
    child = known->second.second.value_or(child);
  };
  lower(root, {});
  walk(root, [&](const Value& node, const KeyPath& /*path*/) { for_each_child(node, lower); });
}

std::optional<Value> numpy_number(const Value& value) {
  const Object* recipe = get_recipe(value, "scalar");
  const auto dtype =
      recipe == nullptr ? std::nullopt : number_dtype(recipe->args.as<Tuple>().items[0]);
  if (!dtype) {
    return std::nullopt;
  }
  const std::string& bytes = raw_bytes(recipe->args.as<Tuple>().items[1]);
  const std::string_view name = dtype_name(*dtype);
  if (name.starts_with("int") || name.starts_with("uint")) {
    return integer_from_bytes(name.starts_with('u') ? bytes + '\0' : bytes);
  }
  switch (*dtype) {
    case DType::Bool:
      return bytes[0] != 0;
    case DType::Float32:
      return number_in<float>(bytes);
    case DType::Float64:
      return number_in<double>(bytes);
    default:
      return std::nullopt;
  }
}

bool is_consistent_numpy(const Object& object) {
  try {
    return check(object);
  } catch (const MismatchError&) {
    return false;
  } catch (const std::out_of_range&) {
    return false;
  }
}

}  // namespace waypost
