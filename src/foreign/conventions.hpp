// Tells apart the checkpoints of the compat classes, since several may save to one folder. Each
// class stores a Convention that names its layout.
#pragma once

#include "catalog/retention/pruner.hpp"

namespace waypost {

// False if the convention's class never gives a file this name.
bool may_be_named_by(const Convention& convention, std::string_view file);

// The Scope of every folder that has a convention.
bool is_governed_by(const Convention& convention, const Entry& entry);

// `prune`, by the rules in `keep` if there are any. Throws UsageError if those would make slim what
// is not a run's or a Trainer's, or if the checkpoints seem to be those of several `Checkpoint`
// objects, since the folder has the limit of only the last.
Pruning prune_any_folder(Inventory& inventory, bool dry_run,
                         const std::vector<KeepRule>& keep = {});

}  // namespace waypost
