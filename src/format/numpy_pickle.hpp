// The recipes by which NumPy pickles its dtypes, scalars and arrays.
#pragma once

#include "waypost/value.hpp"

namespace waypost {

// NumPy believes a pickled dtype, and a false one makes it treat bytes as pointers.
// True if `object` is one of its recipes and every size and flag in it is right.
bool is_consistent_numpy(const Object& object);

}  // namespace waypost
