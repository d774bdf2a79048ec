#include "format/torch/dialect.hpp"

#include <algorithm>

#include "format/pickle/python_values.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

void require_arguments(std::string_view what, const std::vector<Value>& args, std::size_t least) {
  if (args.size() < least) {
    fail<DamagedError>("{} in the pickle has {} parts, not {}", what, args.size(), least);
  }
}

DType storage_dtype(const Global& storage_class) {
  if (storage_class.name == "UntypedStorage") {
    return DType::UInt8;
  }
  for (const DTypeInfo& info : dtype_table()) {
    if (!info.storage_class.empty() && info.storage_class == storage_class.name) {
      return info.dtype;
    }
  }
  fail<Error>("the storage class {} is unknown to this version of Waypost",
              quote(storage_class.full_name()));
}

bool truth(const Value& value) {
  return value.kind() == Kind::Int ? value.as_int() != 0 : value.as_bool();
}

void check_geometry(const Tensor& tensor) {
  if (const auto problem = geometry_problem(tensor)) {
    fail<DamagedError>("a tensor in the pickle {}", *problem);
  }
}

void apply_metadata(Tensor& tensor, const Value& metadata) {
  if (metadata.is_none()) {
    return;
  }
  const auto& entries = metadata.as<Dict>().entries;
  for (const auto& [key, flag] : entries) {
    if ((key.as_string() != "conj" && key.as_string() != "neg") || entries.size() > 2) {
      fail<Error>("a tensor has the flag {}, which is unknown to this version of Waypost",
                  quote(key.as_string()));
    }
    (key.as_string() == "conj" ? tensor.conjugated : tensor.negated) = truth(flag);
  }
}

std::optional<Value> rebuild_parameter(const std::vector<Value>& args) {
  require_arguments("a parameter", args, 3);
  const auto* data = args[0].get_if<Tensor>();
  if (data == nullptr || !data->subclass.is_none()) {
    return std::nullopt;
  }
  Tensor parameter = *data;
  parameter.role = Tensor::Role::Parameter;
  parameter.requires_grad = truth(args[1]);
  parameter.attributes = args.size() > 3 ? args[3] : Value();
  return parameter;
}

// How torch saves the tensors of devices that have no storage, such as XLA's.
std::optional<Value> rebuild_device_tensor(const std::vector<Value>& args) {
  require_arguments("a device tensor", args, 4);
  const auto* data = args[0].get_if<Tensor>();
  if (data == nullptr || data->dtype != named_dtype(args[1].as<Global>())) {
    return std::nullopt;
  }
  Tensor tensor = *data;
  tensor.role = Tensor::Role::Plain;
  tensor.requires_grad = truth(args[3]);
  return tensor;
}

// LibTorch wraps lists and dicts in calls that name their types.
bool is_type_tag(const Global& function, const std::vector<Value>& args) {
  return function.module == "torch.jit._pickle" && !args.empty() &&
         (function.name == "restore_type_tag" || function.name.starts_with("build_")) &&
         (args[0].kind() == Kind::List || args[0].kind() == Kind::Dict);
}

// The writer wraps an array that belongs to an object in calls that give torch.load's tensor its
// type back. Here the tensor is an array from the start.
bool restores_array(const Global& function, const std::vector<Value>& args) {
  const auto* array = args.empty() ? nullptr : args[0].get_if<Tensor>();
  if (array == nullptr || array->role != Tensor::Role::NumPy) {
    return false;
  }
  const std::string name = function.full_name();
  return name == "torch.Tensor.cpu" || name == "torch.Tensor.view" ||
         name == "torch.Tensor.numpy" ||
         (name == "numpy.ndarray.view" && args.size() == 2 &&
          is_global(args[1], "ml_dtypes", dtype_name(array->dtype)));
}

}  // namespace

Value TorchDialect::persistent(const Value& id) {
  const auto& parts = id.as<Tuple>().items;
  require_arguments("a persistent id", parts, 2);
  if (parts[0].as_string() == "module") {  // Legacy files attach its source text to a class.
    return parts[1].as<Global>();
  }
  require_arguments("a storage", parts, 5);
  constexpr std::size_t kLongestName = 255;
  const std::string& key = parts[2].as_string();
  if (key.size() > kLongestName || parts[3].as_string().size() > kLongestName) {
    fail<DamagedError>("the storage {} has an impossible key or device", quote(key));
  }
  Tensor whole = Tensor::view(nullptr, storage_dtype(parts[1].as<Global>()),
                              {std::clamp<std::int64_t>(parts[4].as_int(), 0, 1LL << 58)});
  whole.role = Tensor::Role::Storage;
  whole.subclass = parts[1].as<Global>().name == "UntypedStorage" ? parts[1] : Value();
  whole.storage->size_bytes = whole.size_bytes();
  whole.storage->device = parts[3].as_string();
  const auto& claim =
      claims_.try_emplace(key, StorageClaim{whole.storage, whole.dtype}).first->second;
  whole.storage = claim.storage;
  if (key.ends_with(kNumPyKeySuffix)) {
    numpy_storages_.insert(whole.storage.get());
  }
  if (parts.size() > 5 && !parts[5].is_none()) {  // A view of a storage, from before torch 0.4.
    const auto& view = parts[5].as<Tuple>().items;
    require_arguments("a storage view", view, 3);
    whole.offset = view[1].as_int();
    whole.shape = {view[2].as_int()};
  }
  check_geometry(whole);
  return whole;
}

Tensor TorchDialect::rebuild_tensor(std::string_view function,
                                    const std::vector<Value>& args) const {
  const bool v1 = function == "_rebuild_tensor";
  const bool v3 = function == "_rebuild_tensor_v3";
  const bool quantized = function == "_rebuild_qtensor";
  const std::size_t fixed = v1 ? 4 : v3 || quantized ? 7 : 6;
  require_arguments("a tensor", args, fixed);
  const auto& whole = args[0].as<Tensor>();
  Tensor tensor;
  tensor.storage = whole.storage;
  tensor.dtype = v3 ? named_dtype(args[6].as<Global>()) : whole.dtype;
  if (whole.role != Tensor::Role::Storage || (v3 && whole.offset != 0) ||
      quantized != is_quantized(tensor.dtype) ||
      __builtin_add_overflow(whole.offset, args[1].as_int(), &tensor.offset)) {
    throw DamagedError("a tensor in the pickle is not built on a storage of its kind");
  }
  tensor.shape = shape_in(args[2]);
  tensor.strides = shape_in(args[3]);
  if (quantized) {
    args[4].as<Tuple>();
    tensor.quantization = args[4];
  } else if (!v1) {
    tensor.requires_grad = truth(args[4]);
    apply_metadata(tensor, args.size() > fixed ? args[fixed] : Value());
  }
  if (numpy_storages_.contains(tensor.storage.get())) {
    tensor.role = Tensor::Role::NumPy;
  }
  check_geometry(tensor);
  return tensor;
}

std::optional<Value> TorchDialect::rebuild_from_type(const std::vector<Value>& args) {
  require_arguments("a tensor subclass", args, 4);
  const auto* function = args[0].get_if<Global>();
  if (function == nullptr || function->module != "torch._utils") {
    return std::nullopt;
  }
  auto inner = fold(Object{args[0], args[2]});
  if (!inner || inner->as<Tensor>().role != Tensor::Role::Plain) {
    return std::nullopt;
  }
  auto& tensor = inner->as<Tensor>();
  tensor.subclass = is_global(args[1], "torch", "Tensor") ? Value() : args[1].as<Global>();
  tensor.attributes = args[3];
  return inner;
}

std::optional<Value> TorchDialect::fold(const Object& call) {
  const auto* function = call.type.get_if<Global>();
  if (function == nullptr || call.via_new) {
    return std::nullopt;
  }
  const std::string& name = function->name;
  const auto& args = call.args.as<Tuple>().items;
  if (function->module == "torch._utils") {
    if (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor_v3" || name == "_rebuild_tensor" ||
        name == "_rebuild_qtensor") {
      return rebuild_tensor(name, args);
    }
    if (name == "_rebuild_parameter" || name == "_rebuild_parameter_with_state") {
      return rebuild_parameter(args);
    }
    if (name == "_rebuild_device_tensor_from_cpu_tensor") {
      return rebuild_device_tensor(args);
    }
  } else if (function->module == "torch._tensor" &&
             (name == "_rebuild_from_type_v2" || name == "_rebuild_from_type")) {
    return rebuild_from_type(args);
  } else if (is_type_tag(*function, args) || restores_array(*function, args)) {
    return args[0];
  }
  return std::nullopt;
}

}  // namespace waypost
