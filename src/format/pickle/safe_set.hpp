// The safe set is the classes and functions that loading may use without running a file's code.
// Vetting finds the suspects in a value, which are the names that it uses outside that set.
#pragma once

#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "waypost/value.hpp"

namespace waypost {

// Full names, such as "argparse.Namespace".
using AllowedNames = std::set<std::string>;

// Whether a pickle may mention this name at all. `vet` decides how it may be used.
bool is_safe_name(const Global& global);

struct Suspect {
  std::string name;  // Of the class or function.
  std::string key;   // Where it first appears.
};

struct Vetting {
  std::vector<Suspect> suspects;          // One for each name. Allowing them all leaves none.
  std::unordered_set<const void*> nodes;  // The Globals and Objects that must not be built.
};

// Finds what lies outside the safe set and `allowed`, and safe names that are used unsafely.
Vetting vet(const Value& root, const AllowedNames& allowed);

// Whether the value is a module of a TorchScript or LibTorch archive.
bool is_torchscript(const Value& root);

// Says how to load the value, as in "pass allow=['a.B']". It names all that lies outside the safe
// set, since the caller's new list takes the place of the old one.
std::string way_to_allow(const Value& root);

// Throws UnsafeError if there is a suspect. `file` names the file in the message.
void require_safe(const Value& root, const Vetting& vetting, const std::string& file);

}  // namespace waypost
