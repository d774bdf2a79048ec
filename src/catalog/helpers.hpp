// Tells apart the checkpoints of the compat helpers, since several may save to one folder.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// False if the convention's helper never gives a file this name.
bool may_be_named_by(const Convention& convention, std::string_view file);

// Whether the convention's rules and links are about this checkpoint. Always so in a run.
bool is_ruled_by(const Convention& convention, const Entry& entry);

// Whether any checkpoint that it rules was saved or taken in, and is still here.
bool has_committed(const Inventory& inventory, const Convention& convention);

// Those of `inventory.current()` that its own convention rules.
std::vector<const Entry*> ruled_entries(const Inventory& inventory);

// Whether they differ in their models, as those of two `Checkpoint` objects do.
bool hold_different_models(const Convention& convention, std::span<const Entry* const> entries);

// Places a save after the newest. With `afresh`, it abandons all that the convention rules.
Lineage next_lineage(const Inventory& inventory, std::uint64_t last_commit, bool afresh);

}  // namespace waypost
