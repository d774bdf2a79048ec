// Taking checkpoints away, and finishing what a crash interrupted.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// Takes a checkpoint out of the listing with one rename. Returns what `destroy` must then remove.
Path withdraw(const Folder& folder, const Entry& entry);

// Removes withdrawn checkpoints or other leftovers, sparing the files of those in `inventory`.
void destroy(const Inventory& inventory, const Path& remains);

// Moves the members of a committed group to their own names, where that is still to do.
void settle_group(const Folder& folder, const Record& record);

// What earlier writers left unfinished. Unless `alone`, another writer may be at work, and what it
// could still be using is left out.
std::vector<Path> find_leftovers(const Folder& folder, bool alone);

}  // namespace waypost
