// Removing a checkpoint takes two steps, so that a crash never leaves part of one listed:
// `withdraw` hides it with one rename, and `destroy` then deletes those remains.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// Returns the remains. Throws BusyError, with the checkpoint in its place, if the lock was lost.
Path withdraw(const MetadataLock& lock, const Entry& entry);

// Also takes what a crash left over. Spares the files of the checkpoints in `inventory`. The
// remains of a single file must have been synced, since its blocks can be reused at once.
void destroy(const Inventory& inventory, const Path& remains);

}  // namespace waypost
