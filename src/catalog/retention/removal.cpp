#include "catalog/retention/removal.hpp"

#include <unordered_set>

#include "catalog/state/manifest.hpp"
#include "io/durable.hpp"

namespace waypost {
namespace {

void remove_members(const Inventory& inventory, const Path& manifest) {
  const Folder& folder = inventory.folder();
  std::unordered_set<std::string_view> in_use;
  for (const Entry& entry : inventory.entries()) {
    for (const Member& member : entry.record.members) {
      in_use.insert(entry.shape == Shape::Group ? std::string_view(member.name) : "");
    }
  }
  for (const Member& member : members_in(folder.fs, manifest)) {
    if (!in_use.contains(member.name)) {
      folder.fs.remove(folder.path / member.name);
    }
  }
  folder.fs.sync_directory(folder.path);  // The manifest is all that marks them as ours.
}

}  // namespace

Path withdraw(const MetadataLock& lock, const Entry& entry) {
  const Folder& folder = lock.folder();
  const bool group = entry.shape == Shape::Group;
  const Path from = group ? anchor_path(folder, entry.name, entry.shape) : folder.path / entry.name;
  if (group) {
    // The group that replaces this one may be that of a writer that was killed before its sync.
    folder.fs.sync_directory(folder.groups());
  }
  // The rename stays within one folder, because a power cut can tear a rename between two.
  Path remains = group ? retired_manifest_path(folder) : scratch_path(from, Scratch::Catalog);
  lock.confirm();
  folder.fs.rename(from, remains, Overwrite::Yes);
  if (lock.is_lost()) {  // The rename stalled, and another machine may have pinned it meanwhile.
    folder.fs.rename(remains, from, Overwrite::No);
    folder.fs.sync_directory(from.parent_path());
    lock.confirm();
  }
  return remains;
}

void destroy(const Inventory& inventory, const Path& remains) {
  const Folder& folder = inventory.folder();
  const bool group = is_retired_manifest(folder, remains);
  if (group ||
      folder.fs.stat(remains, Links::Keep).value_or(FileInfo()).type == FileType::Directory) {
    // Otherwise a power cut could bring the name back with members missing.
    folder.fs.sync_directory(remains.parent_path());
  }
  if (group) {
    remove_members(inventory, remains);
  }
  remove_tree(folder.fs, remains);
}

}  // namespace waypost
