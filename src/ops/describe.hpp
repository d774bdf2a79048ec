// Short descriptions of values, for people.
#pragma once

#include "waypost/value.hpp"

namespace waypost {

// As in "float32", "dict" or "argparse.Namespace".
std::string type_text(const Value& value);

// As in "[768, 3072]".
std::string shape_text(const Tensor::Shape& shape);

// Much as Python prints it, but cut short. Not escaped.
std::string value_text(const Value& value);

}  // namespace waypost
