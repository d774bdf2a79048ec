// Pins that were set or lifted after a save. Each is an empty file, which cannot be torn.
#pragma once

#include <map>

#include "catalog/state/locks.hpp"

namespace waypost {

// By commit number. A checkpoint that is absent is as its record says.
std::map<std::uint64_t, bool> read_pins(const Folder& folder);

// Durable on return, and so is the checkpoint.
void write_pin(const MetadataLock& lock, std::uint64_t commit, bool pinned);

}  // namespace waypost
