#include "catalog/recovery.hpp"

#include <algorithm>

#include "catalog/retention/slimmer.hpp"
#include "catalog/state/manifest.hpp"
#include "catalog/transaction.hpp"
#include "io/durable.hpp"

namespace waypost {
namespace {

std::vector<Path> find_leftovers(const Folder& folder, bool alone) {
  std::vector<Path> leftovers;
  for (const Path& directory : {folder.path, folder.state(), folder.groups(), folder.additions()}) {
    for (const std::string& name : folder.list_if_present(directory)) {
      const bool ours = is_scratch_name(name, Scratch::Catalog);
      if ((ours && alone) || ((ours || is_scratch_name(name, Scratch::File)) &&
                              is_orphaned(folder.fs, directory / name))) {
        leftovers.push_back(directory / name);
      }
    }
  }
  return leftovers;
}

// Gives a group that only the journal knows its manifest back, if all its members are there.
bool restore_manifest(const Folder& folder, const Entry& entry) {
  const auto is_there = [&](const Member& member) {
    const Path path = folder.path / member.name;
    return folder.has_name(member.name) && is_member(folder.fs, path, member);
  };
  if (!entry.lacks_manifest || !std::ranges::all_of(entry.record.members, is_there)) {
    return false;
  }
  make_directories(folder.fs, folder.groups());
  replace_file(folder.fs, folder.groups() / entry.name, manifest_producer(entry.record),
               Scratch::Catalog);
  return true;
}

}  // namespace

void sync_commit_in_place(const MetadataLock& lock, const Inventory& inventory) {
  const Entry* head = inventory.head();
  if (head != nullptr && head->shape == Shape::Directory && head->is_usable() &&
      !inventory.settings().convention.layout.empty()) {
    lock.folder().fs.sync_directory(lock.folder().path / head->name);
  }
}

Recovery recover(const MetadataLock& lock, Inventory& inventory, bool alone) {
  const Folder& folder = lock.folder();
  lock.sweep_claims();
  inventory.rescan();
  // A killed writer may have renamed a checkpoint without syncing. Others will go in its favour,
  // and the journal is about to name it.
  folder.sync_commits();
  sync_commit_in_place(lock, inventory);
  bool restored = false;
  for (const Entry& entry : inventory.entries()) {
    if (entry.shape == Shape::Group) {
      settle_members(folder, entry.record, entry.shape);
      restored = restore_manifest(folder, entry) || restored;
    } else if (entry.shape == Shape::Directory && inventory.settings().convention.layout.empty()) {
      finish_slimming(lock, entry);
    }
  }
  if (restored) {
    inventory.rescan();
  }
  Recovery recovery{find_leftovers(folder, alone), {}};
  for (const Path& leftover : recovery.leftovers) {
    const std::string name = leftover.stem().stem().native().substr(1);  // ".<name>.<id>.<kind>"
    // A checkpoint that was being retired has the same kind of name, but is in the journal.
    if (Naming(inventory.settings().filename).match(name) &&
        inventory.journal().last_save_as(name) == nullptr) {
      recovery.unfinished.push_back(name);
    }
  }
  return recovery;
}

}  // namespace waypost
