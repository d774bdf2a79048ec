#include "format/pickle/slots.hpp"

#include "format/pickle/ownership.hpp"
#include "format/pickle/python_values.hpp"
#include "format/pickle/writer.hpp"
#include "format/torch/dialect.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

// Unusual tensors arrive in torch's own spelling, built on a slot for their storage.
class SlotDialect final : public TorchDialect {
 public:
  explicit SlotDialect(std::span<const Value> table) : table_(table) {}

  std::optional<Value> fold(const Object& call) override {
    const auto* function = call.type.get_if<Global>();
    if (function == nullptr || function->module != kSlotModule) {
      return TorchDialect::fold(call);
    }
    const auto& args = call.args.as<Tuple>().items;
    if (function->name == "tensor") {
      const auto index = static_cast<std::size_t>(args.at(0).as_int());
      if (index >= table_.size()) {
        throw UsageError("a slot has no tensor");
      }
      return table_[index];
    }
    if (function->name == "name") {
      return Global{args.at(0).as_string(), args.at(1).as_string()};
    }
    if (function->name == "recipe") {
      return Object{args.at(0), args.at(1), args.at(2).as_bool(), args.at(3), {}, args.at(4)};
    }
    if (function->name == "untyped") {
      args.at(0).as<Tensor>().subclass = Global{"torch.storage", "UntypedStorage"};
      return args[0];
    }
    has_choices_ = true;
    const Value state = args.size() > 3 ? args[3] : Value();
    return Object{call.type, Tuple{{args.at(0), Object{args.at(1), args.at(2), false, {}, state}}}};
  }

  bool has_choices() const { return has_choices_; }

 private:
  std::span<const Value> table_;
  bool has_choices_ = false;
};

// A choice holds two forms of one value: the plain one, and the exact one that an object needs.
bool is_choice(const Value& node) { return get_call(node, kSlotModule, "either") != nullptr; }

void make_choices(Value& root) {
  const auto owned = owned_by_objects(root, is_choice);
  const auto choose = [&](Value& node, const Value& /*key*/) {
    if (is_choice(node)) {
      node = node.as<Object>().args.as<Tuple>().items.at(owned.contains(node.identity()) ? 1 : 0);
    }
  };
  choose(root, {});
  walk(root, [&](const Value& node, const KeyPath& /*path*/) { for_each_child(node, choose); });
}

class SlotPickler final : public PickleWriter {
 public:
  SlotPickler(std::vector<const Tensor*>& table, const std::unordered_set<const void*>& opaque)
      : table_(table), opaque_(opaque) {}

 private:
  bool is_opaque(const Value& node) const { return opaque_.contains(node.identity()); }

  void tensor(const Tensor& tensor) override {
    const bool dressed = !tensor.quantization.is_none() || !tensor.subclass.is_none() ||
                         !tensor.attributes.is_none();
    if (dressed) {
      name(kSlotModule, "dress");
      op(Op::Mark);
    }
    integer(static_cast<std::int64_t>(table_.size()));
    op(Op::BinPersId);
    table_.push_back(&tensor);
    if (dressed) {
      value(tensor.quantization);
      value(is_opaque(tensor.subclass) ? Value() : tensor.subclass);
      value(tensor.attributes);
      op(Op::Tuple);
      op(Op::Reduce);
    }
  }

  void bytes(std::string_view data) override { counted(Op::BinBytes, data); }

  // Optimizers key their state by tensor, and an array in its place could not be hashed.
  void key(const Value& node) override {
    if (node.kind() != Kind::Tensor) {
      return value(node);
    }
    name(kSlotModule, "as_key");
    value(node);
    op(Op::Tuple1);
    op(Op::Reduce);
  }

  void global(const Value& node) override {
    const auto& global = node.as<Global>();
    if (is_opaque(node)) {
      placeholder_name(global);
    } else {  // In one piece, so that `find_class` sees the very name that was vetted.
      word(global.module);
      word(global.name);
      op(Op::StackGlobal);
    }
    remember(node);
  }

  void object(const Value& node) override {
    if (!is_opaque(node)) {
      return PickleWriter::object(node);
    }
    // Made empty and filled afterwards, so that it can be part of any cycle.
    const auto& object = node.as<Object>();
    name(kSlotModule, "recipe");
    op(Op::EmptyTuple);
    op(Op::Reduce);
    remember(node);
    op(Op::Mark);
    if (const auto* type = object.type.get_if<Global>()) {
      placeholder_name(*type);
    } else {
      value(object.type);
    }
    value(object.args);
    boolean(object.via_new);
    for (const Value* part : {&object.keywords, &object.state, &object.state_setter}) {
      value(*part);
    }
    op(Op::Mark);
    for (const Value& item : object.items) {
      value(item);
    }
    op(Op::List);
    op(Op::Mark);
    for (const auto& [index, item] : object.entries) {
      key(index);
      value(item);
    }
    op(Op::Dict);
    op(Op::Tuple);
    op(Op::Build);
  }

  void placeholder_name(const Global& global) {
    name(kSlotModule, "name");
    word(global.module);
    word(global.name);
    op(Op::Tuple2);
    op(Op::Reduce);
  }

  std::vector<const Tensor*>& table_;
  const std::unordered_set<const void*>& opaque_;
};

}  // namespace

Value from_slots(std::string_view pickle, std::span<const Value> table, CycleGuard& cycles) {
  SlotDialect dialect(table);
  Value root = parse_pickle(pickle, dialect, cycles).root;
  if (dialect.has_choices()) {
    make_choices(root);
  }
  return root;
}

Slotted to_slots(const Value& root, const std::unordered_set<const void*>& opaque) {
  Slotted slotted;
  slotted.pickle = SlotPickler(slotted.table, opaque).write(root);
  std::unordered_map<const Storage*, std::size_t> numbers;
  for (const Tensor* tensor : slotted.table) {
    slotted.storage_numbers.push_back(
        numbers.try_emplace(tensor->storage.get(), numbers.size()).first->second);
  }
  return slotted;
}

Slotted to_vetted_slots(const Value& root, const std::optional<AllowedNames>& allowed, bool opaque,
                        const std::string& file) {
  // No class of a TorchScript archive can be imported, whatever is allowed.
  const Vetting vetting = is_torchscript(root) ? vet(root, {})
                          : allowed            ? vet(root, *allowed)
                                               : Vetting();
  if (!opaque) {
    require_safe(root, vetting, file);
  }
  return to_slots(root, vetting.nodes);
}

bool is_whole_storage(const Tensor& tensor) {
  return (tensor.role == Tensor::Role::Plain || tensor.role == Tensor::Role::NumPy) &&
         !tensor.requires_grad && !tensor.conjugated && !tensor.negated &&
         !is_quantized(tensor.dtype) && tensor.offset == 0 &&
         tensor.size_bytes() == tensor.storage->size_bytes &&
         tensor.strides == row_major_strides(tensor.shape);
}

}  // namespace waypost
