#include "format/pickle/safe_set.hpp"

#include <algorithm>
#include <map>

#include "format/pickle/numpy.hpp"
#include "format/pickle/python_values.hpp"
#include "value/dtype_table.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

enum class Use : std::uint8_t {
  Mention,     // May be a value, but is never called.
  Call,        // Harmless with any arguments.
  Collection,  // Iterates over its arguments, so they must be data that the file really holds.
  NumPy,       // Trusts its arguments and state, which must be consistent.
  Converting,  // Takes one array, whose elements the file must really hold.
  Forwarding,  // Calls its first argument with its third.
};

// The suspect for a call of something that has no name, and so cannot be allowed.
constexpr const char* kComputed = "(a computed function)";

using Uses = std::map<std::string, Use, std::less<>>;

Uses make_uses() {
  Uses uses;
  const auto add = [&](Use use, const std::string& module,
                       std::initializer_list<const char*> names) {
    for (const char* name : names) {
      uses.emplace(module + "." + name, use);
    }
  };
  add(Use::Collection, "builtins", {"set", "frozenset", "bytearray"});
  add(Use::Call, "builtins", {"complex", "range", "slice"});
  add(Use::Mention, "builtins",
      {"bool", "bytes", "dict", "float", "int", "list", "object", "str", "tuple", "Ellipsis"});
  add(Use::Collection, "collections", {"Counter", "OrderedDict", "defaultdict", "deque"});
  add(Use::Collection, "argparse", {"Namespace"});
  add(Use::Collection, "types", {"SimpleNamespace"});
  add(Use::Collection, "pathlib",
      {"Path", "PosixPath", "PurePath", "PurePosixPath", "PureWindowsPath", "WindowsPath"});
  add(Use::Call, "datetime", {"date", "datetime", "time", "timedelta", "timezone"});

  add(Use::Collection, "torch", {"Size", "device"});
  add(Use::Collection, "torch.torch_version", {"TorchVersion"});
  add(Use::Call, "torch.serialization", {"_get_layout"});
  add(Use::Call, "torch._utils",
      {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_sparse_tensor",
       "_rebuild_meta_tensor_no_storage", "_rebuild_nested_tensor", "_rebuild_wrapper_subclass"});
  add(Use::Forwarding, "torch._tensor", {"_rebuild_from_type", "_rebuild_from_type_v2"});
  add(Use::Mention, "torch",
      {"Tensor", "per_tensor_affine", "per_tensor_symmetric", "per_channel_affine",
       "per_channel_symmetric", "per_channel_affine_float_qparams", "contiguous_format",
       "preserve_format", "channels_last", "channels_last_3d"});
  add(Use::Mention, "torch.nn.parameter", {"Parameter", "Buffer"});
  add(Use::Mention, "torch.storage", {"TypedStorage", "UntypedStorage"});
  for (int bits = 1; bits < 8; ++bits) {  // Dtypes that no stored tensor has, but a config may.
    uses.emplace("torch.int" + std::to_string(bits), Use::Mention);
    uses.emplace("torch.uint" + std::to_string(bits), Use::Mention);
  }
  for (const DTypeInfo& info : dtype_table()) {
    uses.emplace("torch." + std::string(info.name), Use::Mention);
    if (!info.storage_class.empty()) {
      const std::string stem(info.storage_class.substr(0, info.storage_class.rfind("Storage")));
      for (const char* module : {"torch.", "torch.cuda."}) {
        uses.emplace(module + stem + "Storage", Use::Mention);
        uses.emplace(module + stem + "Tensor", Use::Mention);
      }
    }
  }

  add(Use::Converting, "jax.numpy", {"asarray"});
  add(Use::NumPy, "numpy", {"dtype"});
  add(Use::Mention, "numpy",
      {"ndarray", "bool", "bool_", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
       "uint64", "float16", "float32", "float64", "complex64", "complex128"});
  for (const std::string core : {"numpy.core", "numpy._core"}) {
    add(Use::NumPy, core + ".multiarray", {"_reconstruct", "scalar"});
    add(Use::NumPy, core + ".numeric", {"_frombuffer"});
  }
  return uses;
}

std::optional<Use> use_of(const Global& global) {
  static const auto* const uses = new Uses(make_uses());
  const auto found = uses->find(global.full_name());
  // The split matters: module "torch" with the name "cuda.FloatTensor" is another look-up.
  const bool nested = global.name.find('.') != std::string::npos;
  return found == uses->end() || nested ? std::nullopt : std::optional(found->second);
}

bool are_plain_arguments(const Global& type, const std::vector<Value>& args) {
  return std::all_of(args.begin(), args.end(), [&](const Value& argument) {
    if (type.name == "bytearray") {
      return argument.kind() == Kind::Bytes;  // An integer would be a size to allocate.
    }
    if (const auto* items = items_of(argument); items != nullptr && type.name != "deque") {
      std::for_each(items->begin(), items->end(), check_key_size);
    }
    return argument.kind() != Kind::Object && argument.kind() != Kind::Tensor;
  });
}

bool is_one_array(const std::vector<Value>& args) {
  const auto* array = args.size() == 1 ? args[0].get_if<Tensor>() : nullptr;
  return array != nullptr && array->role == Tensor::Role::NumPy &&
         array->size_bytes() <= array->storage->size_bytes;
}

class Vetter {
 public:
  explicit Vetter(const AllowedNames& allowed) : allowed_(allowed) {}

  // The name to blame if `node` must not be built.
  std::optional<std::string> objection(const Value& node) const {
    if (const auto* global = node.get_if<Global>()) {
      return is_allowed(*global) || use_of(*global) || is_allowed_attribute(*global)
                 ? std::nullopt
                 : std::optional(global->full_name());
    }
    const auto* object = node.get_if<Object>();
    return object == nullptr ? std::nullopt : objection(*object);
  }

 private:
  bool is_allowed(const Global& global) const { return allowed_.contains(global.full_name()); }

  // As in torch, `getattr` and a class let a file mention that class's attributes, but call none.
  bool is_allowed_attribute(const Global& global) const {
    const std::size_t dot = global.name.rfind('.');
    return dot != std::string::npos && allowed_.contains("builtins.getattr") &&
           is_allowed({global.module, global.name.substr(0, dot)});
  }

  std::optional<std::string> objection(const Object& object) const {
    const auto* type = object.type.get_if<Global>();
    if (type == nullptr) {
      return kComputed;
    }
    if (!object.state_setter.is_none()) {
      const auto* setter = object.state_setter.get_if<Global>();
      if (setter == nullptr || !is_allowed(*setter)) {
        return setter == nullptr ? kComputed : setter->full_name();
      }
    }
    const auto& args = object.args.as<Tuple>().items;
    for (const Value& argument : args) {  // A placeholder could not stand in for a class here.
      if (argument.kind() == Kind::Global && (is_allowed(*type) || use_of(*type))) {
        if (auto name = objection(argument)) {
          return name;
        }
      }
    }
    const Use use = use_of(*type).value_or(Use::Mention);
    if (is_allowed(*type) && use != Use::Forwarding) {
      return std::nullopt;
    }
    if (use == Use::Forwarding && args.size() == 4 && args[2].kind() == Kind::Tuple &&
        args[0].kind() == Kind::Global && use_of(args[0].as<Global>()) != Use::Forwarding) {
      return objection(Object{args[0], args[2]});
    }
    const bool sound = use == Use::Call ||
                       (use == Use::Collection && are_plain_arguments(*type, args)) ||
                       (use == Use::Converting && is_one_array(args)) ||
                       (use == Use::NumPy && is_consistent_numpy(object));
    return sound && object.keywords.is_none() ? std::nullopt : std::optional(type->full_name());
  }

  const AllowedNames& allowed_;
};

}  // namespace

bool is_safe_name(const Global& global) { return use_of(global).has_value(); }

Vetting vet(const Value& root, const AllowedNames& allowed) {
  Vetting result;
  const Vetter vetter(allowed);
  // One node can have several objections, and each shows only once those before it are allowed.
  AllowedNames with_suspects;
  const Vetter lenient(with_suspects);
  walk(root, [&](const Value& node, const KeyPath& path) {
    if (!vetter.objection(node)) {
      return;
    }
    if (result.nodes.empty()) {
      with_suspects = allowed;
    }
    result.nodes.insert(node.identity());
    for (auto name = lenient.objection(node); name && with_suspects.insert(*name).second;
         name = lenient.objection(node)) {
      result.suspects.push_back({*name, path_text(path)});
    }
  });
  return result;
}

bool is_torchscript(const Value& root) {
  const auto* object = root.get_if<Object>();
  const auto* type = object == nullptr ? nullptr : object->type.get_if<Global>();
  return type != nullptr && (type->module + ".").starts_with("__torch__.");
}

std::string way_to_allow(const Value& root) {
  std::string names;
  for (const Suspect& suspect : vet(root, {}).suspects) {
    if (suspect.name == kComputed) {
      return "pass weights_only=False";
    }
    names += (names.empty() ? "" : ", ") + quote(suspect.name);
  }
  return "pass allow=[" + names + "]";
}

void require_safe(const Value& root, const Vetting& vetting, const std::string& file) {
  if (vetting.suspects.empty()) {
    return;
  }
  if (is_torchscript(root)) {
    fail<UnsafeError>(
        "{} is a TorchScript archive, with the code of {}. To read its tensors, load with "
        "unknown='opaque'. If you trust it and want to run it, use torch.jit.load, which torch "
        "2.14 "
        "has and 2.16 lacks",
        file, quote(vetting.suspects.front().name));
  }
  std::vector<std::string> others;
  for (const Suspect& suspect : std::span(vetting.suspects).subspan(1)) {
    others.push_back(suspect.name);
  }
  const Suspect& first = vetting.suspects.front();
  fail<UnsafeError>(
      "{} needs {} at key {}{}, and building that could run any code. If you trust the file, {}; "
      "to look without building it, load with unknown='opaque'",
      file, quote(first.name), quote(first.key),
      others.empty() ? "" : " (and " + quote_some(others) + ")", way_to_allow(root));
}

}  // namespace waypost
