#include "value/describe.hpp"

#include <fmt/ranges.h>

#include <array>

#include "value/messages.hpp"
#include "value/utf8.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

constexpr std::size_t kLongestText = 60;
constexpr std::size_t kLongestName = 200;

std::string shortened(std::string_view text, std::size_t most_bytes) {
  std::size_t end = 0;
  while (end < std::min(text.size(), most_bytes)) {
    next_code_point(text, end);
  }
  return std::string(text.substr(0, end)) + (end < text.size() ? "..." : "");
}

std::string global_text(const Global& global) {
  return shortened(global.module, kLongestName) + "." + shortened(global.name, kLongestName);
}

std::string big_integer_text(const std::string& bytes) {
  if (bytes.size() > kLongestText) {
    return compose("an integer of {} bytes", bytes.size());
  }
  std::vector<unsigned char> size(bytes.begin(), bytes.end());
  const bool negative = !size.empty() && size.back() >= 0x80;
  unsigned carry = 1;
  for (std::size_t i = 0; negative && i < size.size(); ++i) {
    carry += 0xFFU - size[i];
    size[i] = static_cast<unsigned char>(carry);
    carry >>= 8U;
  }
  std::string digits;
  while (!size.empty()) {
    unsigned rest = 0;
    for (std::size_t i = size.size(); i-- > 0;) {
      rest = rest * 256 + size[i];
      size[i] = static_cast<unsigned char>(rest / 10);
      rest %= 10;
    }
    digits += static_cast<char>('0' + rest);
    while (!size.empty() && size.back() == 0) {
      size.pop_back();
    }
  }
  return (negative ? "-" : "") + std::string(digits.rbegin(), digits.rend());
}

std::string shape_text(const Tensor::Shape& shape) {
  return compose("[{}]", fmt::join(shape, ", "));
}

std::string items_text(const std::vector<Value>& items, char open, char close) {
  std::string text(1, open);
  std::size_t shown = 0;
  for (; shown < items.size() && text.size() < kLongestText; ++shown) {
    const Value& item = items[shown];
    text += shown == 0 ? "" : ", ";
    text += item.kind() < Kind::List ? value_text(item) : type_text(item);
  }
  return text + (shown < items.size() ? compose(", ... {} in all", items.size()) : "") + close;
}

}  // namespace

std::string type_text(const Value& value) {
  if (const auto* tensor = value.get_if<Tensor>()) {
    return std::string(dtype_name(tensor->dtype));
  }
  if (const auto* object = value.get_if<Object>()) {
    const auto* type = object->type.get_if<Global>();
    return type == nullptr                          ? "object"
           : type->name == "_rebuild_sparse_tensor" ? "sparse tensor"
                                                    : global_text(*type);
  }
  static constexpr std::array kNames = {"None",  "bool", "int",   "float", "int",    "str",
                                        "bytes", "list", "tuple", "dict",  "tensor", "name"};
  return kNames.at(static_cast<std::size_t>(value.kind()));
}

std::string value_text(const Value& value) {
  switch (value.kind()) {
    case Kind::Float: {
      const std::string text = key_text(value);
      return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
    }
    case Kind::BigInt:
      return big_integer_text(value.as<BigInt>().bytes);
    case Kind::String:
      return "'" + shortened(value.as_string(), kLongestText) + "'";
    case Kind::Bytes:
      return compose("{} bytes", value.as<Bytes>().data.size());
    case Kind::List:
      return items_text(value.as<List>().items, '[', ']');
    case Kind::Tuple:
      return items_text(value.as<Tuple>().items, '(', ')');
    case Kind::Dict:
      return value.as<Dict>().entries.empty() ? "{}" : "dict";
    case Kind::Tensor:
      return type_text(value) + " " + shape_text(value.as<Tensor>().shape);
    case Kind::Global:
      return global_text(value.as<Global>());
    case Kind::Object:
      return type_text(value);
    default:
      return key_text(value);
  }
}

}  // namespace waypost
