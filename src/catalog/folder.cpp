#include "catalog/folder.hpp"

#include <cerrno>

#include "io/durable.hpp"

namespace waypost {

void Folder::check_identity() const {
  if (!is_locked_by_writer()) {
    return;
  }
  const auto folder = fs.stat(path, Links::Resolve);
  // A folder that was emptied is the same, but whoever opens it next makes a new lock file. So does
  // anyone who finds that file deleted, but only a writer also stores settings and names itself.
  const auto lock_file = fs.stat(locks(), Links::Resolve);
  if (!folder || !folder->is_same_file(identity->folder) ||
      (lock_file && !lock_file->is_same_file(identity->locks) &&
       fs.stat(settings(), Links::Resolve) && read_file(fs, writer()) != identity->holder)) {
    refuse_replaced(folder.has_value());
  }
}

void Folder::refuse_replaced(bool exists) const {
  throw IoError(exists ? ESTALE : ENOENT, path,
                "the run's folder was moved, deleted or replaced since it was opened, so nothing "
                "is changed there; open the run again at the path that it has now");
}

void Folder::sync_commits() const {
  fs.sync_directory(path);
  if (fs.stat(groups(), Links::Resolve)) {
    fs.sync_directory(groups());
  }
}

Folder existing_folder(FileSystem& fs, const Path& path) {
  Folder folder{fs, absolute_path(path)};
  const auto info = fs.stat(folder.path, Links::Resolve);
  if (!info || info->type != FileType::Directory) {
    throw IoError(info ? ENOTDIR : ENOENT, path, "expected the folder of a run");
  }
  return folder;
}

}  // namespace waypost
