#include "io/file_system.hpp"

#include <cerrno>
#include <thread>

#include "value/messages.hpp"

namespace waypost {
namespace {

// `move(offset, bytes)` returns how many it read or wrote. Returns false if that was ever none.
template <class Byte, class Move>
bool move_all(std::uint64_t offset, std::span<Byte> bytes, const Move& move) {
  while (!bytes.empty()) {
    try {
      const std::size_t count = move(offset, bytes);
      if (count == 0) {
        return false;
      }
      offset += count;
      bytes = bytes.subspan(count);
    } catch (const IoError& error) {
      if (error.code() != EINTR) {
        throw;
      }
    }
  }
  return true;
}

// Inodes see through links, ".." and bind mounts alike.
bool are_one_file(FileSystem& fs, const Path& a, const Path& b) {
  const auto first = fs.stat(a, Links::Resolve);
  const auto second = fs.stat(b, Links::Resolve);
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
    const auto info = fs.stat(at, Links::Keep);
    if (info && info->type == FileType::Symlink &&
        (--links_left < 0 ||
         passes_through(fs, at.parent_path() / fs.read_link(at), name, links_left))) {
      return true;
    }
  }
  return false;
}

}  // namespace

void FileSystem::pause(std::chrono::milliseconds duration) {
  std::this_thread::sleep_for(duration);
}

void read_all(File& file, std::uint64_t offset, std::span<std::byte> into, Cache cache,
              std::uint64_t file_bytes) {
  const auto read = [&](std::uint64_t at, auto rest) {
    return at < file_bytes ? file.read_some(at, rest, cache) : rest.size();
  };
  if (!move_all(offset, into, read)) {
    throw DamagedError("the file became shorter while it was being read");
  }
}

void write_all(File& file, std::uint64_t offset, std::span<const std::byte> bytes, Cache cache) {
  const auto write = [&](std::uint64_t at, auto rest) { return file.write_some(at, rest, cache); };
  if (!move_all(offset, bytes, write)) {
    throw IoError(EIO, {}, "the file system accepted no bytes");
  }
}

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
