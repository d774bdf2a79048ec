// Taking checkpoints away, and finishing what a crash interrupted.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

// Takes a checkpoint out of the listing with one rename. Returns what `destroy` must then remove.
Path withdraw(const Folder& folder, const Entry& entry);

// Removes withdrawn checkpoints or other leftovers, sparing the files of those in `inventory`.
void destroy(const Inventory& inventory, const Path& remains);

// None if the manifest is missing or unreadable.
std::vector<Member> members_in(const Folder& folder, const Path& manifest);

// A new name for the manifest of a group that is on its way out. `destroy` removes its members.
Path retired_manifest_path(const Folder& folder);
bool is_retired_manifest(const Folder& folder, const Path& path);

// Makes a group's commit durable and moves its members to their own names, if that is still to do.
void settle_group(const Folder& folder, const Record& record);

// Makes all that is listed durable. A writer may have renamed a checkpoint, and not yet synced.
void sync_commits(const Folder& folder);

// What earlier writers left unfinished. Unless `alone`, another writer may be at work, and what it
// could still be using is left out.
std::vector<Path> find_leftovers(const Folder& folder, bool alone);

}  // namespace waypost
