// Tells which values belong to an object, and so must keep their exact types.
//
// In a plain container, a NumPy array is stored as a tensor and a NumPy scalar as a number, so that
// torch.load opens the file with its defaults. An object such as a DataFrame needs the real thing.
// The plain containers are those that torch.load opens: dicts, lists, tuples, sets and Counters.
#pragma once

#include <functional>
#include <unordered_set>

#include "waypost/value.hpp"

namespace waypost {

// Returns the identities of the nodes that an object, or a tensor's attributes, lead to. They may
// lie in plain containers as well. An object for which `is_marker` is true owns nothing.
std::unordered_set<const void*> owned_by_objects(
    const Value& root, const std::function<bool(const Value&)>& is_marker = {});

}  // namespace waypost
