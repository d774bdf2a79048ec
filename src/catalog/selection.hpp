// Works out which checkpoints a Selector means.
#pragma once

#include <vector>

#include "catalog/inventory.hpp"
#include "waypost/run.hpp"

namespace waypost {

// The file that a selector names outright, if it does.
std::optional<Path> named_path(const Selector& selector);

// The run's own entry for a file: under its name, through a link, or as a copy. Null if none.
const Entry* entry_for(const Inventory& inventory, const Path& path);
// The same, given the record that the file holds.
const Entry* entry_for(const Inventory& inventory, const Path& path,
                       const std::optional<Record>& record);

// In order of preference, with those believed damaged in their places. Empty only for "latest" or
// "best" in a run with no checkpoints; any other miss is a UsageError.
std::vector<const Entry*> candidates(const Inventory& inventory, const Selector& selector);

// The first of those that is not known to be damaged. Throws UsageError.
const Entry& choose_usable(const Inventory& inventory, const Selector& selector);

}  // namespace waypost
