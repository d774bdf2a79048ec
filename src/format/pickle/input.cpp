#include "format/pickle/input.hpp"

#include <bit>

#include "format/pickle/python_values.hpp"
#include "value/messages.hpp"
#include "value/utf8.hpp"

namespace waypost {
namespace {

// Python 2 has one type for text and bytes.
Value old_string(std::string bytes) {
  return is_utf8(bytes) ? Value(std::move(bytes)) : Value(Bytes{std::move(bytes)});
}

}  // namespace

void PickleInput::malformed(std::string_view what) const {
  fail<DamagedError>("the pickle is malformed at byte {}: {}", position(), what);
}

void PickleInput::spend(std::size_t cost) {
  if (cost > budget_) {
    throw LimitError("the pickle copies the same values far more often than any real one does");
  }
  budget_ -= cost;
}

Value PickleInput::text(std::string bytes) const {
  if (!is_utf8(bytes)) {
    malformed("a string is not UTF-8");
  }
  return bytes;
}

Value PickleInput::integer_line() {
  std::string_view digits = line();
  if (digits == "00" || digits == "01") {
    return digits == "01";
  }
  digits.remove_suffix(digits.ends_with('L') ? 1 : 0);
  return integer_from_text(digits);
}

Value PickleInput::global(std::string_view module, std::string_view name) {
  spend(module.size() + name.size());
  if (!is_utf8(module) || !is_utf8(name) || module.find('\n') != std::string_view::npos ||
      name.find('\n') != std::string_view::npos) {
    malformed("the name of a class is not a line of text");
  }
  return modern_name(module, name);
}

std::optional<Value> PickleInput::read_literal(Op op) {
  switch (op) {
    case Op::None:
      return Value();
    case Op::NewTrue:
    case Op::NewFalse:
      return op == Op::NewTrue;
    case Op::BinInt1:
      return get<std::uint8_t>();
    case Op::BinInt2:
      return get<std::uint16_t>();
    case Op::BinInt:
      return get<std::int32_t>();
    case Op::Long1:
      return integer_from_bytes(counted<std::uint8_t>());
    case Op::Long4:
      return integer_from_bytes(counted<std::uint32_t>());
    case Op::TextInt:
    case Op::TextLong:
      return integer_line();
    case Op::BinFloat:
      return std::bit_cast<double>(__builtin_bswap64(get<std::uint64_t>()));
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
      const std::string_view module = line();
      return global(module, line());
    }
    default:
      return std::nullopt;
  }
}

}  // namespace waypost
