#include "catalog/retention/removal.hpp"

#include <unordered_set>
#include <utility>

#include "catalog/state/manifest.hpp"
#include "io/durable.hpp"

namespace waypost {

namespace {

// With the dot of a scratch name, this begins with two, which no draft of a manifest does.
constexpr std::string_view kRetired = ".retired";

void remove_members(const Inventory& inventory, const Path& manifest) {
  const Folder& folder = inventory.folder();
  std::unordered_set<std::string_view> in_use;
  for (const Entry& entry : inventory.entries()) {
    for (const Member& member : entry.record.members) {
      in_use.insert(entry.shape == Shape::Group ? std::string_view(member.name) : "");
    }
  }
  for (const Member& member : members_in(folder, manifest)) {
    if (!in_use.contains(member.name)) {
      folder.fs.remove(folder.path / member.name);
    }
  }
  folder.fs.sync_directory(folder.path);  // The manifest is all that marks them as ours.
}

}  // namespace

bool is_retired_manifest(const Folder& folder, const Path& path) {
  return path.parent_path() == folder.groups() && path.filename().native().find(kRetired) == 1;
}

std::vector<Member> members_in(const Folder& folder, const Path& manifest) {
  const auto record = read_manifest(folder.fs, manifest);
  return record ? record->members : std::vector<Member>();
}

Path retired_manifest_path(const Folder& folder) {
  return scratch_path(folder.groups() / kRetired, Scratch::Catalog);
}

Path withdraw(const Folder& folder, const Entry& entry) {
  const bool group = entry.shape == Shape::Group;
  const Path from = group ? anchor_path(folder, entry.name, entry.shape) : folder.path / entry.name;
  if (group) {
    // The group in whose favour it goes may be that of a writer that was killed before its sync.
    folder.fs.sync_directory(folder.groups());
  }
  // Within its folder: a power cut can tear a rename between two.
  Path remains = group ? retired_manifest_path(folder) : scratch_path(from, Scratch::Catalog);
  folder.fs.rename(from, remains, Overwrite::Yes);
  return remains;
}

void destroy(const Inventory& inventory, const Path& remains) {
  const Folder& folder = inventory.folder();
  const bool group = is_retired_manifest(folder, remains);
  if (group ||
      folder.fs.stat(remains, Follow::No).value_or(FileInfo()).type == FileType::Directory) {
    // Otherwise a power cut could bring the name back with members missing.
    folder.fs.sync_directory(remains.parent_path());
  }
  if (group) {
    remove_members(inventory, remains);
  }
  remove_tree(folder.fs, remains);
}

void settle_group(const Folder& folder, const Record& record) {
  bool moved = false;
  for (const Member& member : record.members) {
    if (member.staged.empty() || !folder.fs.stat(folder.path / member.staged, Follow::No)) {
      continue;
    }
    if (!std::exchange(moved, true)) {
      // Otherwise a power cut could undo the commit, after the files that it replaces are gone.
      folder.fs.sync_directory(folder.groups());
    }
    folder.fs.rename(folder.path / member.staged, folder.path / member.name, Overwrite::Yes);
  }
  if (moved) {
    folder.fs.sync_directory(folder.path);
  }
}

void sync_commits(const Folder& folder) {
  folder.fs.sync_directory(folder.path);
  if (folder.fs.stat(folder.groups(), Follow::Yes)) {
    folder.fs.sync_directory(folder.groups());
  }
}

std::vector<Path> find_leftovers(const Folder& folder, bool alone) {
  std::vector<Path> leftovers;
  for (const Path& directory : {folder.path, folder.state(), folder.groups()}) {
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

}  // namespace waypost
