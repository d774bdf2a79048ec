// Finds NaN among stored numbers. The vector instructions are chosen at run time.
#pragma once

#include <cstddef>
#include <span>

#include "waypost/dtype.hpp"

namespace waypost {

// `items` are whole numbers, at any alignment. Always false for a dtype that has no NaN.
bool holds_nan(DType dtype, std::span<const std::byte> items);

}  // namespace waypost
