// The recipes by which NumPy pickles its dtypes, scalars and arrays.
#pragma once

#include <optional>

#include "waypost/value.hpp"

namespace waypost {

// NumPy believes a pickled dtype, and a false one makes it treat bytes as pointers.
// True if `object` is one of its recipes and every size and flag in it is right.
bool is_consistent_numpy(const Object& object);

// Replaces the arrays of numbers under `root` by Tensors that own their data. Throws LimitError
// on deep nesting.
void lower_numpy_arrays(Value& root);

// Returns the Bool, Int or Float that a NumPy scalar holds, and nothing for any other value.
std::optional<Value> numpy_number(const Value& value);

}  // namespace waypost
