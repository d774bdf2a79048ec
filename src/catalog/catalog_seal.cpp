// The part of Catalog that commits a folder which another program has written in place.
#include <algorithm>
#include <cerrno>

#include "catalog/catalog.hpp"
#include "catalog/state/manifest.hpp"

namespace waypost {
namespace {

// Syncs and describes every file under `root / below`. Hidden ones count: DCP's index is one.
void enrol_tree(FileSystem& fs, const Path& root, const Path& below, Record& record) {
  const Path directory = below.empty() ? root : root / below;
  std::vector<std::string> names = fs.list(directory);
  std::sort(names.begin(), names.end());
  for (const std::string& name : names) {
    const Path path = directory / name;
    if (is_scratch_name(name, Scratch::Catalog)) {
      remove_tree(fs, path);  // The manifest of a seal that was cut off.
    } else if (fs.stat(path, Follow::No).value_or(FileInfo()).type == FileType::Directory) {
      enrol_tree(fs, root, below / name, record);
    } else if (const auto info = fs.stat(path, Follow::Yes);
               info && info->type == FileType::Regular && below / name != kManifestName) {
      fs.open(path, OpenMode::Read)->sync();
      record.members.push_back(describe_member(fs, path, below / name));
    }
  }
  fs.sync_directory(directory);
}

}  // namespace

void Catalog::seal(Draft draft) {
  // The name is taken, by the folder itself, and only a file's may be.
  draft.shape = Shape::File;
  draft.collision = Collision::Replace;
  Record record = begin(std::move(draft))->record();
  const Path path = folder_.path / record.name;
  enrol_tree(folder_.fs, path, {}, record);
  if (record.members.empty()) {
    throw IoError(ENOENT, path, "expected a checkpoint's files in this folder");
  }
  folder_.fs.sync_directory(folder_.path);
  const Path manifest = anchor_path(folder_, record.name, Shape::Directory);
  replace_file(folder_.fs, manifest, manifest_producer(record), Scratch::Catalog);
  inventory_.add(committed_entry(folder_, record, Shape::Directory, Integrity::sound()));
}

}  // namespace waypost
