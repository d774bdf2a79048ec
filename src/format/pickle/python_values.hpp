// Python's built-in types, as pickles spell them and as Values hold them.
#pragma once

#include <optional>
#include <string_view>

#include "waypost/value.hpp"

namespace waypost {

bool is_global(const Value& value, std::string_view module, std::string_view name);

// The Object, if `value` is a call of that global.
Object* get_call(const Value& value, std::string_view module, std::string_view name);

// As in `set(argument)`.
Value builtin_call(const char* name, Value argument);

// Finds the dtype of a name such as `torch.float32`. Throws Error if it is unknown.
DType named_dtype(const Global& global);

// A Tuple of integers.
Value shape_value(const Tensor::Shape& shape);
// From a Tuple or List of integers, or a torch.Size. Throws MismatchError or LimitError.
Tensor::Shape shape_in(const Value& value);

// Gives Python 2's names, which protocol 2 uses, their present ones.
Global modern_name(std::string_view module, std::string_view name);

// From little-endian two's complement, and from decimal text.
Value integer_from_bytes(std::string_view bytes);
Value integer_from_text(std::string_view text);

// The value itself, for the calls by which old protocols spell bytes, ordered dicts, nested
// classes and new objects.
std::optional<Value> fold_builtin_call(const Object& call);

// Throws LimitError if Python would take long to hash `key`.
void check_key_size(const Value& key);

}  // namespace waypost
