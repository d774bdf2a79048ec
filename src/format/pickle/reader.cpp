#include "format/pickle/reader.hpp"

#include <unordered_map>
#include <utility>

#include "format/pickle/input.hpp"
#include "format/pickle/python_values.hpp"
#include "format/pickle/safe_set.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// What it costs to copy a value's own contents.
std::size_t shallow_size(const Value& value) {
  switch (value.kind()) {
    case Kind::String:
      return value.as_string().size();
    case Kind::Bytes:
      return value.as<Bytes>().data.size();
    case Kind::List:
      return value.as<List>().items.size();
    case Kind::Tuple:
      return value.as<Tuple>().items.size();
    case Kind::Dict:
      return value.as<Dict>().entries.size();
    case Kind::Object: {
      const Object* array = get_call(value, "builtins", "bytearray");
      const auto* args = array == nullptr ? nullptr : &array->args.as<Tuple>().items;
      const auto* bytes =
          args == nullptr || args->empty() ? nullptr : args->front().get_if<Bytes>();
      return bytes == nullptr ? 1 : bytes->data.size();
    }
    default:
      return 1;
  }
}

// True of the safe set. What a class of the user's does with its input is the user's affair.
bool copies_its_input(const Value& type) {
  const auto* global = type.get_if<Global>();
  return global != nullptr &&
         (is_safe_name(*global) || global->module == "_codecs" || global->module == "builtins");
}

class Machine {
 public:
  Machine(std::string_view bytes, PickleDialect& dialect, CycleGuard& cycles)
      : in_(bytes), dialect_(dialect), cycles_(cycles), size_(bytes.size()) {}

  ParsedPickle run() {
    try {
      for (auto op = in_.get<Op>(); op != Op::Stop; op = in_.get<Op>()) {
        if (auto literal = in_.read_literal(op)) {
          stack_.push_back(std::move(*literal));
        } else {
          collect(op);
        }
      }
      return {pop(), in_.position()};
    } catch (const MismatchError& error) {  // From an accessor: the file holds the wrong kind.
      in_.malformed(error.what());
    }
  }

 private:
  // Runs the opcodes that make and fill containers, and passes the others on.
  void collect(Op op) {
    switch (op) {
      case Op::Tuple1:
      case Op::Tuple2:
      case Op::Tuple3:
        return push(Tuple{pop_last(static_cast<std::size_t>(op) - 0x84)});
      case Op::Tuple:
        return push(Tuple{pop_marked()});
      case Op::List:
        return push(List{pop_marked()});
      case Op::FrozenSet:
        return push(builtin_call("frozenset", List{pop_marked()}));
      case Op::Dict: {
        auto items = pop_marked();
        push(Dict{});
        return assign(std::move(items));
      }
      case Op::Append:
        return append(pop_last(1));
      case Op::Appends:
        return append(pop_marked());
      case Op::SetItem:
        return assign(pop_last(2));
      case Op::SetItems:
        return assign(pop_marked());
      case Op::AddItems:
        return add_to_set(pop_marked());
      default:
        return construct(op);
    }
  }

  // Runs the opcodes that make objects, and passes the others on.
  void construct(Op op) {
    switch (op) {
      case Op::Reduce:
      case Op::NewObj: {
        const auto parts = pop_last(2);
        return call({parts[0], parts[1], op == Op::NewObj});
      }
      case Op::NewObjEx: {
        const auto parts = pop_last(3);
        parts[2].as<Dict>();
        return call({parts[0], parts[1], true, parts[2]});
      }
      case Op::Obj: {
        auto parts = pop_marked();
        if (parts.empty()) {
          in_.malformed("an object has no class");
        }
        const Value type = parts.front();
        parts.erase(parts.begin());
        const bool via_new = parts.empty();
        return call({type, Tuple{std::move(parts)}, via_new});
      }
      case Op::StackGlobal: {
        const auto parts = pop_last(2);
        return push(in_.global(parts[0].as_string(), parts[1].as_string()));
      }
      case Op::BinPersId:
        return push(dialect_.persistent(pop()));
      case Op::Build:
        return build(pop());
      default:
        return arrange(op);
    }
  }

  // Runs the opcodes of the stack, the memo and the framing.
  void arrange(Op op) {
    switch (op) {
      case Op::Proto:
        if (in_.get<std::uint8_t>() > 5) {
          in_.malformed("the protocol is newer than 5");
        }
        return;
      case Op::Frame:
        in_.take(sizeof(std::uint64_t));
        return;
      case Op::Mark:
        marks_.push_back(stack_.size());
        return;
      case Op::Pop:
        return discard();
      case Op::PopMark:
        pop_marked();
        return;
      case Op::Dup:
        return push_again(top());
      case Op::Memoize:
        return remember(remembered_);
      case Op::BinPut:
        return remember(in_.get<std::uint8_t>());
      case Op::LongBinPut:
        return remember(in_.get<std::uint32_t>());
      case Op::TextPut:
        return remember(in_.number_line<std::size_t>());
      case Op::BinGet:
        return recall(in_.get<std::uint8_t>());
      case Op::LongBinGet:
        return recall(in_.get<std::uint32_t>());
      case Op::TextGet:
        return recall(in_.number_line<std::size_t>());
      default:
        in_.malformed(compose("unknown opcode 0x{:02x}", static_cast<unsigned>(op)));
    }
  }

  void push(Value value) { stack_.push_back(std::move(value)); }

  void push_again(Value value) {
    if (value.kind() == Kind::List || value.kind() == Kind::Dict || value.kind() == Kind::Object) {
      shared_.try_emplace(value.identity(), false);
    }
    return push(std::move(value));
  }

  std::size_t available() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  void require(std::size_t count) const {
    if (available() < count) {
      in_.malformed("an operand is missing");
    }
  }

  const Value& top() const {
    require(1);
    return stack_.back();
  }

  Value pop() {
    require(1);
    Value value = std::move(stack_.back());
    stack_.pop_back();
    return value;
  }

  std::vector<Value> pop_last(std::size_t count) {
    require(count);
    const auto first = stack_.end() - static_cast<std::ptrdiff_t>(count);
    std::vector<Value> values(std::make_move_iterator(first),
                              std::make_move_iterator(stack_.end()));
    stack_.erase(first, stack_.end());
    return values;
  }

  std::vector<Value> pop_marked() {
    if (marks_.empty()) {
      in_.malformed("a mark is missing");
    }
    auto values = pop_last(available());
    marks_.pop_back();
    return values;
  }

  void remember(std::size_t index) {
    if (index > size_ + 255) {
      in_.malformed("a memo index is out of range");
    }
    if (index >= memo_.size()) {
      memo_.resize(index + 1);
    }
    remembered_ += memo_[index] ? 0U : 1U;
    memo_[index] = top();
  }

  void recall(std::size_t index) {
    if (index >= memo_.size() || !memo_[index]) {
      in_.malformed("it refers to a value that it never stored");
    }
    return push_again(*memo_[index]);
  }

  // The node about to be changed. Only a change to a node that has a second reference can close
  // a cycle.
  const Value& target() {
    const auto shared = shared_.find(top().identity());
    if (shared != shared_.end() && !std::exchange(shared->second, true)) {
      cycles_.watch(top());
    }
    return top();
  }

  void append(std::vector<Value> values) {
    const Value& node = target();
    auto& items = node.kind() == Kind::Object ? node.as<Object>().items : node.as<List>().items;
    items.insert(items.end(), std::make_move_iterator(values.begin()),
                 std::make_move_iterator(values.end()));
  }

  void add_to_set(std::vector<Value> values) {
    const Object* set = get_call(target(), "builtins", "set");
    if (set == nullptr || set->args.as<Tuple>().items.size() != 1) {
      in_.malformed("it adds members to something that is no set");
    }
    push_again(set->args.as<Tuple>().items.front());
    append(std::move(values));
    stack_.pop_back();
  }

  void assign(std::vector<Value> values) {
    const Value& node = target();
    auto& entries =
        node.kind() == Kind::Object ? node.as<Object>().entries : node.as<Dict>().entries;
    if (values.size() % 2 != 0) {
      in_.malformed("a key has no value");
    }
    for (std::size_t i = 0; i < values.size(); i += 2) {
      check_key_size(values[i]);
      entries.emplace_back(std::move(values[i]), std::move(values[i + 1]));
    }
  }

  void build(Value state) {
    in_.spend(shallow_size(state));
    const auto* object = top().get_if<Object>();
    if (object != nullptr && copies_its_input(object->type) && state.kind() == Kind::Tuple) {
      for (const Value& part : state.as<Tuple>().items) {
        in_.spend(shallow_size(part));
      }
    }
    const Value& node = target();
    auto* dict = node.get_if<Dict>();
    (dict != nullptr && dict->ordered ? dict->attributes : node.as<Object>().state) =
        std::move(state);
  }

  void call(Object object) {
    in_.spend(object.args.as<Tuple>().items.size());
    const auto* function = object.type.get_if<Global>();
    is_from_dill_ = is_from_dill_ || (function != nullptr && function->module == "dill._dill");
    std::optional<Value> folded = dialect_.fold(object);
    if (!folded && copies_its_input(object.type)) {
      for (const Value& argument : object.args.as<Tuple>().items) {
        in_.spend(shallow_size(argument));
      }
    }
    if (!folded && !object.via_new) {
      folded = fold_builtin_call(object);
    }
    const auto& args = object.args.as<Tuple>().items;
    if (folded && !args.empty() && folded->identity() == args.front().identity()) {
      return push_again(std::move(*folded));
    }
    return push(folded ? std::move(*folded) : Value(std::move(object)));
  }

  // `setter(object, state)`, with the result dropped, is how a state setter is pickled.
  void discard() {
    if (available() == 0) {
      pop_marked();
      return;
    }
    const Value dropped = pop();
    const auto* call = dropped.get_if<Object>();
    if (call != nullptr && available() > 0 && top().kind() == Kind::Object) {
      const auto& args = call->args.as<Tuple>().items;
      if (args.size() == 2 && args[0].identity() == top().identity()) {
        target().as<Object>().state_setter = call->type;
        return build(args[1]);
      }
    }
    if (call != nullptr && is_from_dill_ && available() > 0) {
      keep_effect_of(dropped);
    }
  }

  // dill fills in a function or class by calls whose results it drops. A tree of values has no
  // place for such a call, so the value on top becomes `(value, call, ...)[0]`.
  void keep_effect_of(const Value& call) {
    if (top().identity() != with_effects_.identity() || with_effects_.is_none()) {
      with_effects_ = Object{Global{"operator", "getitem"}, Tuple{{Tuple{{pop()}}, 0}}};
      push(with_effects_);
    }
    target().as<Object>().args.as<Tuple>().items.front().as<Tuple>().items.push_back(call);
  }

  PickleInput in_;
  PickleDialect& dialect_;
  CycleGuard& cycles_;
  const std::size_t size_;
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  std::vector<std::optional<Value>> memo_;
  std::size_t remembered_ = 0;
  bool is_from_dill_ = false;
  Value with_effects_;                            // The last value that `keep_effect_of` made.
  std::unordered_map<const void*, bool> shared_;  // Whether the guard watches it already.
};

}  // namespace

ParsedPickle parse_pickle(std::string_view bytes, PickleDialect& dialect, CycleGuard& cycles) {
  return Machine(bytes, dialect, cycles).run();
}

}  // namespace waypost
