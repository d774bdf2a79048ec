// Short descriptions of values, for people.
#pragma once

#include "waypost/value.hpp"

namespace waypost {

// As in "float32", "dict" or "argparse.Namespace".
std::string type_text(const Value& value);

// Much as Python prints it, but cut short. Not escaped.
std::string value_text(const Value& value);

}  // namespace waypost
