#include "foreign/replacing.hpp"

#include <set>

#include "catalog/state/manifest.hpp"
#include "foreign/layouts/trainer_state.hpp"
#include "io/durable.hpp"

namespace waypost {
namespace {

constexpr const char* kSetAsideExtension = ".replaced";

void move_other_files(FileSystem& fs, const Path& from, const Path& to) {
  std::set<std::string> left = {std::string(kManifestName)};
  for (const Member& member : members_in(fs, from / kManifestName)) {
    // The old training state would not fit the new.
    if (!layouts::trainer_entry_of(member.name).empty()) {
      left.insert(member.name);
    }
  }
  for (const std::string& name : fs.list(from)) {
    if (!left.contains(name) && !fs.stat(to / name, Links::Keep)) {
      fs.rename(from / name, to / name, Overwrite::No);
    }
  }
  fs.sync_directory(to);
}

}  // namespace

Path set_aside_path(const Path& checkpoint) {
  return checkpoint.parent_path() / ("." + checkpoint.filename().native() + kSetAsideExtension);
}

void replace_folder(FileSystem& fs, const Path& checkpoint, const std::function<void()>& publish) {
  if (!fs.stat(checkpoint, Links::Keep)) {
    return publish();
  }
  fs.rename(checkpoint, set_aside_path(checkpoint), Overwrite::No);
  try {
    fs.sync_directory(checkpoint.parent_path());
    publish();
  } catch (const IoError&) {
    if (!fs.stat(checkpoint, Links::Keep)) {
      finish_replacing(fs, checkpoint);
    }
    throw;
  }
  finish_replacing(fs, checkpoint);
}

std::vector<Path> being_replaced(FileSystem& fs, const Path& parent) {
  std::vector<Path> checkpoints;
  for (const std::string& name : fs.list(parent)) {
    if (name.starts_with(".checkpoint-") && name.ends_with(kSetAsideExtension)) {
      checkpoints.push_back(parent / Path(name.substr(1)).stem());
    }
  }
  return checkpoints;
}

void finish_replacing(FileSystem& fs, const Path& checkpoint) {
  const Path parent = checkpoint.parent_path();
  const Path old = set_aside_path(checkpoint);
  if (!fs.stat(checkpoint, Links::Keep)) {
    fs.rename(old, checkpoint, Overwrite::No);
    fs.sync_directory(parent);
    return;
  }
  fs.sync_directory(parent);  // A killed writer may have published without a sync.
  if (fs.stat(old, Links::Keep).value_or(FileInfo()).type == FileType::Directory) {
    move_other_files(fs, old, checkpoint);
  }
  // Half a folder must never be taken back, so the folder loses its name before its files.
  const Path remains = scratch_path(checkpoint, Scratch::Catalog);
  fs.rename(old, remains, Overwrite::No);
  fs.sync_directory(parent);
  remove_tree(fs, remains);
}

}  // namespace waypost
