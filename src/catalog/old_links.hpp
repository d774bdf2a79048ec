// Plain files under the links' names, in a folder that another program began.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// Frees the names for the links. A copy of a sound checkpoint that was taken in is removed, and any
// other file gets a new name, with a warning. Returns true if the best link is a copy of the best,
// which stays. Does nothing in a run. Throws IoError.
bool clear_old_links(const Inventory& inventory);

}  // namespace waypost
