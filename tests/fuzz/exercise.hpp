// What the fuzzers do with a value once it has been parsed.
#pragma once

#include "waypost/value.hpp"

namespace waypost {

// Vets it, prepares it for Python, and reads the elements of its tensors.
void exercise(const Value& root);

// Saves it, and aborts unless the result loads and verifies.
void check_round_trip(const Value& root);

}  // namespace waypost
