// Python's built-in types, as pickles spell them and as Values hold them.
#pragma once

#include <optional>
#include <string_view>

#include "waypost/value.hpp"

namespace waypost {

bool is_global(const Value& value, std::string_view module, std::string_view name);

// Returns the Object if `value` is a call of that global, and otherwise null.
Object* get_call(const Value& value, std::string_view module, std::string_view name);

// Makes a call such as `set(argument)`.
Value builtin_call(const char* name, Value argument);

// Finds the dtype of a name such as `torch.float32`. Throws Error if it is unknown.
DType named_dtype(const Global& global);

// Makes a Tuple of integers.
Value shape_value(const Tensor::Shape& shape);
// Reads a Tuple or List of integers, or a torch.Size. Throws MismatchError or LimitError.
Tensor::Shape shape_in(const Value& value);

// Gives Python 2's names, which protocol 2 uses, their present ones.
Global modern_name(std::string_view module, std::string_view name);

// These read little-endian two's complement, and decimal text.
Value integer_from_bytes(std::string_view bytes);
Value integer_from_text(std::string_view text);

// Old protocols spell bytes, ordered dicts, nested classes and new objects as calls. This returns
// the value that such a call stands for.
std::optional<Value> fold_builtin_call(const Object& call);

// Throws LimitError if Python would take long to hash `key`.
void check_key_size(const Value& key);

}  // namespace waypost
