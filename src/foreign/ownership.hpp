// Whether Waypost or another program saved the checkpoints of a folder.
#pragma once

#include <algorithm>

#include "catalog/inventory.hpp"

namespace waypost {

// False for a folder that another program wrote, even if a torn file there has a name like ours.
inline bool holds_a_run(const Inventory& inventory) {
  const Settings& settings = inventory.settings();
  return (!settings.filename.empty() && settings.convention.layout.empty()) ||
         std::ranges::any_of(inventory.entries(), [](const Entry& entry) {
           return entry.record.commit > 0 || entry.shape != Shape::File;
         });
}

}  // namespace waypost
