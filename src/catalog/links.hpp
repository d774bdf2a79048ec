// The `best` and `latest` links. They are for people and other tools; nothing here reads them.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// Points each link at its checkpoint, atomically. Where symbolic links are refused, `best` is a
// copy and `latest` is left out. Returns a warning for each name that something else has taken.
std::vector<std::string> update_links(const Inventory& inventory);

}  // namespace waypost
