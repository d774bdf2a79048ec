// Short descriptions of values, for people.
#pragma once

#include "waypost/value.hpp"

namespace waypost {

// Names the type, as in "float32", "dict" or "argparse.Namespace".
std::string type_text(const Value& value);

// Spells the value much as Python prints it, but cut short. The text is not escaped.
std::string value_text(const Value& value);

}  // namespace waypost
