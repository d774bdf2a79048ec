// Whether a run's checkpoints fit on its disk, and what to do when they do not. Changes nothing.
#pragma once

#include <optional>
#include <string>

#include "catalog/inventory.hpp"

namespace waypost {

// A warning, if what the rules will keep cannot fit, going by the size of the newest checkpoint.
// A rule without a bound counts for one. Throws if that checkpoint cannot be opened.
std::optional<std::string> forecast_full_disk(const Inventory& inventory);

// The remedy for a save of this size that has met a full disk: a `prune` command that frees that
// much, and keeps all that it can.
std::string remedy_for_full_disk(Inventory inventory, std::uint64_t size_bytes);

}  // namespace waypost
