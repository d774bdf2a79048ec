// What a RunView shows of a folder in which another program saved some or all of the checkpoints.
// Those have the commit number 0, and the step kNoStep if the folder tells none.
#pragma once

#include <optional>
#include <vector>

#include "catalog/inventory.hpp"

namespace waypost {

// The members mean what those of RunView do.
struct ForeignView {
  std::vector<Checkpoint> checkpoints;
  std::vector<Checkpoint> history;
  std::optional<Checkpoint> latest;
  std::optional<Checkpoint> best;
  std::optional<Checkpoint> worst;
  std::optional<Best> ranking;
};

// Nothing if the inventory tells all. It may scan again. Throws IoError.
std::optional<ForeignView> view_foreign(Inventory& inventory);

// Throws UsageError if the folder has checkpoints, and only another program saved them.
void require_own_checkpoints(Inventory& inventory);
// The same, but it only warns if none has a step, since those may be the starting weights of a run
// that has yet to begin.
void require_followable(Inventory& inventory);

}  // namespace waypost
