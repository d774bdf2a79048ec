#include "format/pickle_reader.hpp"

#include <bit>
#include <charconv>
#include <unordered_map>

#include "format/little_endian.hpp"
#include "format/pickle_opcodes.hpp"
#include "format/python_values.hpp"
#include "format/safe_set.hpp"
#include "value/messages.hpp"
#include "value/utf8.hpp"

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
      : in_(bytes, "the pickle"),
        dialect_(dialect),
        cycles_(cycles),
        size_(bytes.size()),
        budget_(16 * bytes.size() + (16U << 20U)) {}

  ParsedPickle run() {
    try {
      for (auto op = in_.get<Op>(); op != Op::Stop; op = in_.get<Op>()) {
        if (auto literal = read_literal(op)) {
          stack_.push_back(std::move(*literal));
        } else if (!collect(op) && !construct(op) && !arrange(op)) {
          malformed(compose("unknown opcode 0x{:02x}", static_cast<unsigned>(op)));
        }
      }
      return {pop(), in_.position()};
    } catch (const MismatchError& error) {  // From an accessor: the file holds the wrong kind.
      malformed(error.what());
    }
  }

 private:
  [[noreturn]] void malformed(std::string_view what) const {
    fail<DamagedError>("the pickle is malformed at byte {}: {}", in_.position(), what);
  }

  // A few bytes can refer to a large value again and again, and have it copied each time.
  void spend(std::size_t cost) {
    if (cost > budget_) {
      throw LimitError("the pickle copies the same values far more often than any real one does");
    }
    budget_ -= cost;
  }

  template <class Length>
  std::string counted() {
    return std::string(in_.take(in_.get<Length>()));
  }

  Value text(std::string bytes) const {
    if (!is_utf8(bytes)) {
      malformed("a string is not UTF-8");
    }
    return bytes;
  }

  // Python 2 has one type for text and bytes.
  static Value old_string(std::string bytes) {
    return is_utf8(bytes) ? Value(std::move(bytes)) : Value(Bytes{std::move(bytes)});
  }

  template <class Number>
  Number number_line() {
    const std::string_view line = in_.line();
    Number number{};
    if (std::from_chars(line.begin(), line.end(), number).ptr != line.end() || line.empty()) {
      malformed("expected a number");
    }
    return number;
  }

  Value integer_line() {
    std::string_view line = in_.line();
    if (line == "00" || line == "01") {
      return line == "01";
    }
    line.remove_suffix(line.ends_with('L') ? 1 : 0);
    return integer_from_text(line);
  }

  Value global(std::string_view module, std::string_view name) {
    spend(module.size() + name.size());
    if (!is_utf8(module) || !is_utf8(name) || module.find('\n') != std::string_view::npos ||
        name.find('\n') != std::string_view::npos) {
      malformed("the name of a class is not a line of text");
    }
    return modern_name(module, name);
  }

  std::optional<Value> read_literal(Op op) {
    switch (op) {
      case Op::None:
        return Value();
      case Op::NewTrue:
      case Op::NewFalse:
        return op == Op::NewTrue;
      case Op::BinInt1:
        return in_.get<std::uint8_t>();
      case Op::BinInt2:
        return in_.get<std::uint16_t>();
      case Op::BinInt:
        return in_.get<std::int32_t>();
      case Op::Long1:
        return integer_from_bytes(counted<std::uint8_t>());
      case Op::Long4:
        return integer_from_bytes(counted<std::uint32_t>());
      case Op::TextInt:
      case Op::TextLong:
        return integer_line();
      case Op::BinFloat:
        return std::bit_cast<double>(__builtin_bswap64(in_.get<std::uint64_t>()));
      case Op::TextFloat:
        return number_line<double>();
      case Op::ShortBinUnicode:
        return text(counted<std::uint8_t>());
      case Op::BinUnicode:
        return text(counted<std::uint32_t>());
      case Op::BinUnicode8:
        return text(counted<std::uint64_t>());
      case Op::ShortBinString:
        return old_string(counted<std::uint8_t>());
      case Op::BinString:
        return old_string(counted<std::uint32_t>());
      case Op::ShortBinBytes:
        return Bytes{counted<std::uint8_t>()};
      case Op::BinBytes:
        return Bytes{counted<std::uint32_t>()};
      case Op::BinBytes8:
        return Bytes{counted<std::uint64_t>()};
      case Op::ByteArray8:
        return builtin_call("bytearray", Bytes{counted<std::uint64_t>()});
      case Op::EmptyTuple:
        return Tuple{};
      case Op::EmptyList:
        return List{};
      case Op::EmptyDict:
        return Dict{};
      case Op::EmptySet:
        return builtin_call("set", List{});
      case Op::Global: {
        const std::string_view module = in_.line();
        return global(module, in_.line());
      }
      default:
        return std::nullopt;
    }
  }

  // Opcodes that make and fill containers.
  bool collect(Op op) {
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
        return false;
    }
  }

  // Opcodes that make objects.
  bool construct(Op op) {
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
          malformed("an object has no class");
        }
        const Value type = parts.front();
        parts.erase(parts.begin());
        const bool via_new = parts.empty();
        return call({type, Tuple{std::move(parts)}, via_new});
      }
      case Op::StackGlobal: {
        const auto parts = pop_last(2);
        return push(global(parts[0].as_string(), parts[1].as_string()));
      }
      case Op::BinPersId:
        return push(dialect_.persistent(pop()));
      case Op::Build:
        return build(pop());
      default:
        return false;
    }
  }

  // Opcodes of the stack, the memo and the framing.
  bool arrange(Op op) {
    switch (op) {
      case Op::Proto:
        if (in_.get<std::uint8_t>() > 5) {
          malformed("the protocol is newer than 5");
        }
        return true;
      case Op::Frame:
        in_.take(sizeof(std::uint64_t));
        return true;
      case Op::Mark:
        marks_.push_back(stack_.size());
        return true;
      case Op::Pop:
        return discard();
      case Op::PopMark:
        pop_marked();
        return true;
      case Op::Dup:
        return push_again(top());
      case Op::Memoize:
        return remember(remembered_);
      case Op::BinPut:
        return remember(in_.get<std::uint8_t>());
      case Op::LongBinPut:
        return remember(in_.get<std::uint32_t>());
      case Op::TextPut:
        return remember(number_line<std::size_t>());
      case Op::BinGet:
        return recall(in_.get<std::uint8_t>());
      case Op::LongBinGet:
        return recall(in_.get<std::uint32_t>());
      case Op::TextGet:
        return recall(number_line<std::size_t>());
      default:
        return false;
    }
  }

  bool push(Value value) {
    stack_.push_back(std::move(value));
    return true;
  }

  bool push_again(Value value) {
    if (value.kind() == Kind::List || value.kind() == Kind::Dict || value.kind() == Kind::Object) {
      shared_.try_emplace(value.identity(), false);
    }
    return push(std::move(value));
  }

  std::size_t available() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  void require(std::size_t count) const {
    if (available() < count) {
      malformed("an operand is missing");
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
      malformed("a mark is missing");
    }
    auto values = pop_last(available());
    marks_.pop_back();
    return values;
  }

  bool remember(std::size_t index) {
    if (index > size_ + 255) {
      malformed("a memo index is out of range");
    }
    if (index >= memo_.size()) {
      memo_.resize(index + 1);
    }
    remembered_ += memo_[index] ? 0U : 1U;
    memo_[index] = top();
    return true;
  }

  bool recall(std::size_t index) {
    if (index >= memo_.size() || !memo_[index]) {
      malformed("it refers to a value that it never stored");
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

  bool append(std::vector<Value> values) {
    const Value& node = target();
    auto& items = node.kind() == Kind::Object ? node.as<Object>().items : node.as<List>().items;
    items.insert(items.end(), std::make_move_iterator(values.begin()),
                 std::make_move_iterator(values.end()));
    return true;
  }

  bool add_to_set(std::vector<Value> values) {
    const Object* set = get_call(target(), "builtins", "set");
    if (set == nullptr || set->args.as<Tuple>().items.size() != 1) {
      malformed("it adds members to something that is no set");
    }
    push_again(set->args.as<Tuple>().items.front());
    append(std::move(values));
    stack_.pop_back();
    return true;
  }

  bool assign(std::vector<Value> values) {
    const Value& node = target();
    auto& entries =
        node.kind() == Kind::Object ? node.as<Object>().entries : node.as<Dict>().entries;
    if (values.size() % 2 != 0) {
      malformed("a key has no value");
    }
    for (std::size_t i = 0; i < values.size(); i += 2) {
      check_key_size(values[i]);
      entries.emplace_back(std::move(values[i]), std::move(values[i + 1]));
    }
    return true;
  }

  bool build(Value state) {
    spend(shallow_size(state));
    const auto* object = top().get_if<Object>();
    if (object != nullptr && copies_its_input(object->type) && state.kind() == Kind::Tuple) {
      for (const Value& part : state.as<Tuple>().items) {
        spend(shallow_size(part));
      }
    }
    const Value& node = target();
    auto* dict = node.get_if<Dict>();
    (dict != nullptr && dict->ordered ? dict->attributes : node.as<Object>().state) =
        std::move(state);
    return true;
  }

  bool call(Object object) {
    spend(object.args.as<Tuple>().items.size());
    std::optional<Value> folded = dialect_.fold(object);
    if (!folded && copies_its_input(object.type)) {
      for (const Value& argument : object.args.as<Tuple>().items) {
        spend(shallow_size(argument));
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
  bool discard() {
    if (available() == 0) {
      pop_marked();
      return true;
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
    return true;
  }

  Cursor in_;
  PickleDialect& dialect_;
  CycleGuard& cycles_;
  const std::size_t size_;
  std::size_t budget_;
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  std::vector<std::optional<Value>> memo_;
  std::size_t remembered_ = 0;
  std::unordered_map<const void*, bool> shared_;  // Whether the guard watches it already.
};

}  // namespace

ParsedPickle parse_pickle(std::string_view bytes, PickleDialect& dialect, CycleGuard& cycles) {
  return Machine(bytes, dialect, cycles).run();
}

}  // namespace waypost
