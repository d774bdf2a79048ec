#include "catalog/folder.hpp"

namespace waypost {

Folder existing_folder(FileSystem& fs, const Path& path) {
  Folder folder{fs, absolute_path(path)};
  const auto info = fs.stat(folder.path, Follow::Yes);
  if (!info || info->type != FileType::Directory) {
    throw IoError(info ? ENOTDIR : ENOENT, path, "expected the folder of a run");
  }
  return folder;
}

}  // namespace waypost
