#include "format/pickle/python_values.hpp"

#include <algorithm>
#include <cstring>

#include "value/limits.hpp"
#include "value/messages.hpp"
#include "value/utf8.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

std::optional<Value> fold_latin1(const std::vector<Value>& args) {
  if (args.size() != 2 || args[0].kind() != Kind::String || args[1].kind() != Kind::String ||
      (args[1].as_string() != "latin1" && args[1].as_string() != "latin-1")) {
    return std::nullopt;
  }
  const std::string& text = args[0].as_string();
  Bytes bytes;
  bytes.data.reserve(text.size());
  for (std::size_t at = 0; at < text.size();) {
    const auto code_point = next_code_point(text, at);
    if (!code_point || *code_point > 0xFF) {
      throw DamagedError("a bytes value in the pickle holds a character above 255");
    }
    bytes.data += static_cast<char>(*code_point);
  }
  return bytes;
}

// Python 2 passes the entries as a list of pairs.
std::optional<Value> fold_ordered_dict(const std::vector<Value>& args) {
  Dict dict;
  dict.ordered = true;
  if (args.empty()) {
    return dict;
  }
  if (args.size() > 1 || items_of(args[0]) == nullptr) {
    return std::nullopt;
  }
  for (const Value& pair : *items_of(args[0])) {
    const auto* halves = items_of(pair);
    if (halves == nullptr || halves->size() != 2) {
      return std::nullopt;
    }
    check_key_size(halves->front());
    dict.entries.emplace_back(halves->front(), halves->back());
  }
  return dict;
}

std::optional<Value> fold_getattr(const std::vector<Value>& args) {
  constexpr std::size_t kLongestName = 1000;
  const Global* outer = args.size() == 2 ? args[0].get_if<Global>() : nullptr;
  if (outer == nullptr || args[1].kind() != Kind::String ||
      outer->full_name().size() > kLongestName) {
    return std::nullopt;
  }
  return Global{outer->module, outer->name + "." + args[1].as_string()};
}

// Protocol 1's way to call `cls.__new__`.
std::optional<Value> fold_reconstructor(const std::vector<Value>& args) {
  if (args.size() != 3 || !is_global(args[1], "builtins", "object")) {
    return std::nullopt;
  }
  return Object{args[0], Tuple{}, true};
}

void count_key_items(const Value& key, std::size_t& count) {
  count += 1 + (key.kind() == Kind::BigInt ? key.as<BigInt>().bytes.size() / 64 : 0);
  if (count > kMaxKeyItems) {
    fail<LimitError>("a dict key or set member holds more than {} items", kMaxKeyItems);
  }
  if (const auto* tuple = key.get_if<Tuple>()) {
    for (const Value& item : tuple->items) {
      count_key_items(item, count);
    }
  } else if (const Object* slice = get_call(key, "builtins", "slice")) {
    count_key_items(slice->args, count);
  }
}

}  // namespace

bool is_global(const Value& value, std::string_view module, std::string_view name) {
  const auto* global = value.get_if<Global>();
  return global != nullptr && global->name == name && global->module == module;
}

Object* get_call(const Value& value, std::string_view module, std::string_view name) {
  auto* object = value.get_if<Object>();
  return object != nullptr && is_global(object->type, module, name) ? object : nullptr;
}

Value builtin_call(const char* name, Value argument) {
  return Object{Global{"builtins", name}, Tuple{{std::move(argument)}}};
}

Global modern_name(std::string_view module, std::string_view name) {
  if (module == "__builtin__") {
    name = name == "xrange" ? "range" : name == "unicode" ? "str" : name == "long" ? "int" : name;
    module = name == "reduce" ? "functools" : "builtins";
  } else if (module == "copy_reg") {
    module = "copyreg";
  } else if (module == "exceptions") {
    module = "builtins";
  } else if (module == "pathlib._local") {
    module = "pathlib";
  }
  return {std::string(module), std::string(name)};
}

Value integer_from_bytes(std::string_view bytes) {
  const auto sign_of = [](char byte) { return (byte & 0x80) != 0 ? '\xFF' : '\0'; };
  while (bytes.size() > 1 && bytes.back() == sign_of(bytes[bytes.size() - 2])) {
    bytes.remove_suffix(1);
  }
  if (bytes.size() > sizeof(std::int64_t)) {
    return BigInt{std::string(bytes)};
  }
  if (bytes.empty()) {
    return 0;
  }
  std::int64_t number = sign_of(bytes.back()) == '\0' ? 0 : -1;
  std::memcpy(&number, bytes.data(), bytes.size());
  return number;
}

Value integer_from_text(std::string_view text) {
  constexpr std::size_t kMostDigits = 4300;  // Python's own limit; converting is quadratic.
  if (text.size() > kMostDigits) {
    fail<LimitError>("an integer in the pickle has more than {} digits", kMostDigits);
  }
  const bool negative = text.starts_with('-');
  const std::string_view digits = text.substr(negative ? 1 : 0);
  if (digits.empty() || digits.find_first_not_of("0123456789") != std::string_view::npos) {
    fail<DamagedError>("the pickle holds {} in place of an integer", quote(text));
  }
  std::string bytes(digits.size() / 2 + 2, '\0');
  for (const char digit : digits) {
    int carry = negative ? '0' - digit : digit - '0';
    for (char& byte : bytes) {
      carry += static_cast<unsigned char>(byte) * 10;
      byte = static_cast<char>(carry & 0xFF);
      carry >>= 8;
    }
  }
  return integer_from_bytes(bytes);
}

std::optional<Value> fold_builtin_call(const Object& call) {
  const auto& args = call.args.as<Tuple>().items;
  if (is_global(call.type, "collections", "OrderedDict")) {
    return fold_ordered_dict(args);
  }
  if (is_global(call.type, "_codecs", "encode")) {
    return fold_latin1(args);
  }
  if (is_global(call.type, "builtins", "bytes") && args.empty()) {
    return Bytes{};
  }
  if (is_global(call.type, "builtins", "bytearray")) {
    const auto bytes = fold_latin1(args);
    return bytes ? std::optional(builtin_call("bytearray", *bytes)) : std::nullopt;
  }
  if (is_global(call.type, "builtins", "getattr")) {
    return fold_getattr(args);
  }
  if (is_global(call.type, "copyreg", "_reconstructor")) {
    return fold_reconstructor(args);
  }
  return std::nullopt;
}

void check_key_size(const Value& key) {
  std::size_t count = 0;
  count_key_items(key, count);
}

DType named_dtype(const Global& global) {
  const auto dtype = dtype_from_name(global.name);
  if (!dtype) {
    fail<Error>("the dtype {} is unknown to this version of Waypost", quote(global.full_name()));
  }
  return *dtype;
}

Value shape_value(const Tensor::Shape& shape) { return Tuple{{shape.begin(), shape.end()}}; }

Tensor::Shape shape_in(const Value& value) {
  const Object* size = get_call(value, "torch", "Size");
  const bool wrapped = size != nullptr && size->args.as<Tuple>().items.size() == 1;
  const Value& sequence = wrapped ? size->args.as<Tuple>().items.front() : value;
  const auto& items =
      sequence.kind() == Kind::List ? sequence.as<List>().items : sequence.as<Tuple>().items;
  if (items.size() > kMaxDimensions) {
    fail<LimitError>("a tensor has more than {} dimensions", kMaxDimensions);
  }
  Tensor::Shape numbers(items.size());
  std::transform(items.begin(), items.end(), numbers.begin(),
                 [](const Value& item) { return item.as_int(); });
  return numbers;
}

}  // namespace waypost
