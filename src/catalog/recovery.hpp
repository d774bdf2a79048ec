// What a new writer does about the crash of the last one.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

struct Recovery {
  std::vector<Path> leftovers;          // Hidden files and folders, for `destroy`.
  std::vector<std::string> unfinished;  // The checkpoints that were begun and never committed.
};

// Makes the newest commit durable if it was made in place, where the manifest's rename lies in the
// checkpoint's own folder. `Folder::sync_commits` does not reach that.
void sync_commit_in_place(const MetadataLock& lock, const Inventory& inventory);

// Rescans, and finishes the commits that were cut off after their rename. Deletes nothing. Unless
// `alone`, another writer may be at work, and what that could still be using is no leftover.
Recovery recover(const MetadataLock& lock, Inventory& inventory, bool alone);

}  // namespace waypost
