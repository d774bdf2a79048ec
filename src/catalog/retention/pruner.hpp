// Pruning applies the keep rules on request, from any process, and is safe beside a writer. It also
// removes what a writer leaves: checkpoints that are abandoned, or were saved under other rules.
#pragma once

#include "catalog/retention/slimmer.hpp"

namespace waypost {

// What `prune` did, or would do. Each list is oldest first.
struct Pruning {
  std::vector<Entry> removed{};
  std::vector<Entry> slimmed{};  // As they were before.
  std::vector<Entry> held{};     // Would have gone, but for a hold or a follower.
  std::vector<Entry> failed{};   // Could not be removed or made slim; a warning said why.
  std::optional<std::string> absent_metric{};  // Of a Best rule. Nothing is removed then.
  std::uint64_t freed_bytes = 0;
};

// A dry run verifies the same survivors, and writes nothing. `vet` sees each plan, and may throw.
Pruning prune(Inventory& inventory, bool dry_run,
              const std::function<void(const RetentionPlan&)>& vet = {},
              EntryOfFile entry_of = nullptr);

}  // namespace waypost
