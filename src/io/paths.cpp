#include "io/file_system.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Inodes see through links, ".." and bind mounts alike.
bool are_one_file(FileSystem& fs, const Path& a, const Path& b) {
  const auto first = fs.stat(a, Follow::Yes);
  const auto second = fs.stat(b, Follow::Yes);
  return a == b ||
         (first && second && first->device == second->device && first->inode == second->inode);
}

// Whether resolving `path` looks up `name`, which need not exist yet.
bool passes_through(FileSystem& fs, const Path& path, const Path& name, int& links_left) {
  for (Path at = path; at.has_relative_path(); at = at.parent_path()) {
    if (at.filename() == name.filename() &&
        are_one_file(fs, at.parent_path(), name.parent_path())) {
      return true;
    }
    const auto info = fs.stat(at, Follow::No);
    if (info && info->type == FileType::Symlink &&
        (--links_left < 0 ||
         passes_through(fs, at.parent_path() / fs.read_link(at), name, links_left))) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool depends_on(FileSystem& fs, const Path& path, const Path& changed) {
  int links_left = 256;  // Links can form a loop.
  try {
    return passes_through(fs, path, changed, links_left) ||
           are_one_file(fs, path, changed.parent_path());
  } catch (const IoError&) {
    return true;
  }
}

Path absolute_path(const Path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    fail<UsageError>("{} is not a path", quote_path(path));
  }
  // Not lexically_normal: "link/.." is not the folder that holds the link.
  Path absolute;
  for (const Path& part : std::filesystem::absolute(path)) {
    if (!part.empty() && part != ".") {
      absolute /= part;
    }
  }
  return absolute;
}

}  // namespace waypost
