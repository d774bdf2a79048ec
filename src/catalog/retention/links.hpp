// The `best` and `latest` links. They are for people and other tools; nothing here reads them.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// Points each link at its checkpoint, atomically, as if `leaving`, oldest first, were gone. Where
// symbolic links are refused, `best` is a copy and `latest` is left out.
//
// A foreign file under a link's name stays in a run. In a folder that another program began, it is
// removed if it is a copy of a sound checkpoint, and otherwise gets a new name.
// Returns a warning for each name that stays taken, and for each link that could not be made.
// Throws IoError if a link may still lead to its old checkpoint.
std::vector<std::string> update_links(const MetadataLock& lock, const Inventory& inventory,
                                      Entries leaving = {});

}  // namespace waypost
