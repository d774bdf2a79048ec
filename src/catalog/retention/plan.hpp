// Decides which checkpoints go. The writer, `prune` and the mirror all go by this. Touches no file.
//
// A checkpoint is unwanted if no rule keeps it, and it is not pinned, in doubt, the newest, or
// the newest that can be resumed from. It is to be made slim if the same holds but for rules that
// need only some entries. Its successors are the survivors in whose favour it would go. Nothing
// changes until all are Sound.
#pragma once

#include <functional>

#include "catalog/inventory.hpp"
#include "catalog/retention/rules.hpp"

namespace waypost {

using EntryFilter = std::function<bool(const Entry&)>;

struct RetentionOptions {
  // What may go. Each takes in those before it.
  enum class Reach : std::uint8_t {
    SameRules,  // What was saved under the folder's present rules.
    AnyRules,
    Abandoned,  // What a rewind left behind.
  };

  Reach reach = Reach::SameRules;
  EntryFilter considers{};  // If set, the rules see only the checkpoints that it picks.
  EntryFilter spares{};     // If set, it is asked about each checkpoint that would change.
};

// A checkpoint to rewrite, and the sorted names of the entries that it keeps.
struct Slimming {
  Entry entry;
  std::vector<std::string> only;
};

// Points into the inventory. Its lists are oldest first.
struct RetentionPlan {
  std::vector<const Entry*> considered{};
  std::vector<Reason> reasons{};
  std::vector<const Entry*> unwanted{};
  std::vector<Slimming> to_slim{};
  std::vector<const Entry*> spared{};  // Of the unwanted.
  std::vector<const Entry*> successors{};
  std::optional<std::string> absent_metric{};  // Of a Best rule. Nothing is unwanted then.

  // A successor to verify, after which the plan must be made anew. Null if there is none.
  const Entry* unverified() const;
  // What may be retired now: the unwanted, or nothing while a successor is unverified.
  Entries retirable() const { return unverified() == nullptr ? Entries(unwanted) : Entries(); }
};

RetentionPlan plan_retention(const Inventory& inventory, const RetentionOptions& options = {});

// Whether a rule would keep a checkpoint with this record, if it were saved now.
bool would_keep(const Inventory& inventory, const RetentionOptions& options, Record record);

}  // namespace waypost
