#include "catalog/removal.hpp"

#include <unordered_set>

#include "catalog/codec.hpp"
#include "io/durable.hpp"

namespace waypost {

Path withdraw(const Folder& folder, const Entry& entry) {
  const bool group = entry.shape == Shape::Group;
  const Path from = group ? anchor_path(folder, entry.name, entry.shape) : folder.path / entry.name;
  if (group) {
    make_directories(folder.fs, folder.retiring());
  }
  Path remains = scratch_path(group ? folder.retiring() / entry.name : from, Scratch::Catalog);
  folder.fs.rename(from, remains, Overwrite::Yes);
  if (entry.shape != Shape::File) {
    // Otherwise a power cut could bring the name back with members missing.
    folder.fs.sync_directory(from.parent_path());
  }
  if (group) {
    folder.fs.sync_directory(folder.retiring());
  }
  return remains;
}

void destroy(const Inventory& inventory, const Path& remains) {
  const Folder& folder = inventory.folder();
  if (remains.parent_path() == folder.retiring()) {
    std::unordered_set<std::string_view> in_use;
    for (const Entry& entry : inventory.entries()) {
      for (const Member& member : entry.record.members) {
        in_use.insert(entry.shape == Shape::Group ? std::string_view(member.name) : "");
      }
    }
    const auto record = decode_record(checked_json(read_file(folder.fs, remains).value_or("")));
    for (const Member& member : record.value_or(Record()).members) {
      if (!in_use.contains(member.name)) {
        folder.fs.remove(folder.path / member.name);
      }
    }
    folder.fs.sync_directory(folder.path);  // The manifest is all that marks them as ours.
  }
  remove_tree(folder.fs, remains);
}

void settle_group(const Folder& folder, const Record& record) {
  bool moved = false;
  for (const Member& member : record.members) {
    if (!member.staged.empty() && folder.fs.stat(folder.path / member.staged, Follow::No)) {
      folder.fs.rename(folder.path / member.staged, folder.path / member.name, Overwrite::Yes);
      moved = true;
    }
  }
  if (moved) {
    folder.fs.sync_directory(folder.path);
  }
}

std::vector<Path> find_leftovers(const Folder& folder, bool alone) {
  std::vector<Path> leftovers;
  for (const Path& directory : {folder.path, folder.state(), folder.groups(), folder.retiring()}) {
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
