// The one seam between the core and the disk. A test can fail or cut off any call here.
#pragma once

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/mount.hpp"
#include "waypost/errors.hpp"

namespace waypost {

// Bypass asks for direct I/O. It is a hint: ignored when unsupported or not aligned to kBlockBytes.
enum class Cache : std::uint8_t { Use, Bypass };
inline constexpr std::uint64_t kBlockBytes = 4096;

// An open file. Every member throws IoError, and may be called from several threads at once.
class File {
 public:
  virtual ~File() = default;

  // May move fewer bytes than asked, or throw EINTR. Reading returns 0 at the end.
  virtual std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache cache) = 0;
  virtual std::size_t write_some(std::uint64_t offset, std::span<const std::byte> bytes,
                                 Cache cache) = 0;
  virtual std::uint64_t size() = 0;
  // Reserves space up to `size_bytes` where that is supported.
  virtual void allocate(std::uint64_t size_bytes) = 0;
  // Takes on the mode, group and owner of the file that `from` leads to, if there is one. What the
  // system refuses is no error, and lets nobody in whom that file shuts out.
  virtual void copy_permissions(const Path& /*from*/) {}
  // Makes the contents durable, though not the name, and reports any failure that closing the file
  // would. After a failure the contents are unknown.
  virtual void sync() = 0;
  // A guess at whether reading this range would be served from memory.
  virtual bool is_cached(std::uint64_t offset, std::uint64_t size_bytes) = 0;
  // A private, writable mapping of the whole file, which outlives this object.
  virtual std::shared_ptr<std::byte> map() = 0;
};

// These carry on through short and interrupted calls. Reading stops at `file_bytes`, and throws
// DamagedError if the file ends before that.
void read_all(File& file, std::uint64_t offset, std::span<std::byte> into, Cache cache,
              std::uint64_t file_bytes);
void write_all(File& file, std::uint64_t offset, std::span<const std::byte> bytes, Cache cache);

enum class OpenMode : std::uint8_t {
  Read,
  Create,  // Fails with EEXIST if the name is taken.
  Update,  // Creates the file if it is missing, and keeps its contents otherwise.
};

enum class FileType : std::uint8_t { Regular, Directory, Symlink, Other };
// Whether a path that ends in a symbolic link means the link itself, or what it leads to.
enum class Links : std::uint8_t { Keep, Resolve };
enum class Overwrite : std::uint8_t { No, Yes };

struct FileInfo {
  FileType type = FileType::Regular;
  std::uint64_t size = 0;
  std::int64_t modified_ns = 0;
  std::uint64_t device = 0;
  std::uint64_t inode = 0;

  bool operator==(const FileInfo&) const = default;
  bool is_same_file(const FileInfo& other) const {
    return device == other.device && inode == other.inode;
  }
};

enum class LockMode : std::uint8_t { Shared, Exclusive };
enum class LockState : std::uint8_t { Unknown, Free, Shared, Exclusive };

// A lock is held until it is destroyed or the process dies. A forked child does not hold it.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

// Every member throws IoError, and may be called from several threads at once.
// A change to a name is durable only after `sync_directory` of its folder.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<File> open(const Path& path, OpenMode mode) = 0;
  // Creates `path` as OpenMode::Create does, for a file that will be renamed over `replaced`.
  // Nobody but its owner can open it who cannot open that one. Call `copy_permissions` once it is
  // written.
  virtual std::unique_ptr<File> create_replacement(const Path& path, const Path& /*replaced*/) {
    return open(path, OpenMode::Create);
  }
  // Returns nothing if there is no such name.
  virtual std::optional<FileInfo> stat(const Path& path, Links links) = 0;
  virtual std::vector<std::string> list(const Path& directory) = 0;
  virtual void make_directory(const Path& path) = 0;
  // Atomic. Overwrite::No fails with EEXIST if `to` is taken.
  virtual void rename(const Path& from, const Path& to, Overwrite overwrite) = 0;
  // Removes a file, link or empty folder. A missing name is no error.
  virtual void remove(const Path& path) = 0;
  virtual void symlink(const Path& target, const Path& link) = 0;
  virtual Path read_link(const Path& link) = 0;
  virtual void sync_directory(const Path& path) = 0;
  // Locks one numbered slot of a file, which is created if missing. Never waits: returns null if
  // another lock is in the way, whichever process holds it.
  virtual std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t slot,
                                             LockMode mode) = 0;
  // Tells of one lock on any of `count` slots, without taking a lock or creating the file. Unknown
  // if the file cannot be opened, or the file system cannot tell. Throws nothing.
  virtual LockState lock_state(const Path& /*path*/, std::uint64_t /*first_slot*/,
                               std::uint64_t /*count*/) {
    return LockState::Unknown;
  }

  // How much more this user can write in a folder. Nothing if that cannot be told.
  virtual std::optional<std::uint64_t> free_bytes(const Path& /*directory*/) { return {}; }

  // The rest are for files that several machines use, and throw nothing. On a shared mount,
  // `stat`, `open` and `list` may answer from a cache. Calls that change something never do.

  // `path` need not exist yet.
  virtual Mount mount(const Path& /*path*/) { return {}; }
  // Makes the next `stat` or `open` of this path answer as the server does.
  virtual void revalidate(const Path& /*path*/) {}
  // Changes the time of a file or folder. Like any change that this machine makes to a folder,
  // that makes the next `list` of it answer as the server does. False if it is there, and cannot
  // be changed. A file's contents may change too.
  virtual bool touch(const Path& /*path*/) { return true; }
  // Lets those who may write in a new folder's parent write in that folder too.
  virtual void inherit_permissions(const Path& /*directory*/) {}
  // Touches a file every few seconds, until the result is destroyed or the process dies.
  virtual std::unique_ptr<FileLock> keep_touching(const Path& /*path*/) { return nullptr; }
  // Lets time pass for other processes.
  virtual void pause(std::chrono::milliseconds duration);
};

// The operating system's files.
FileSystem& real_file_system();

// Whether `path` leads to something of that type.
inline bool has_type(FileSystem& fs, const Path& path, FileType type) {
  const auto info = fs.stat(path, Links::Resolve);
  return info && info->type == type;
}

inline bool means_full_disk(int code) { return code == ENOSPC || code == EDQUOT; }
// Whether an errno value means that the file system lacks a feature.
bool means_unsupported(int code);
// The same for the calls that a save cannot do without, which mounted buckets refuse in more ways.
bool means_weak_file_system(int code);

// Resolves `path` against the working folder as it is now, and drops a trailing separator.
Path absolute_path(const Path& path);

// Whether replacing or removing the name `changed` could alter what `path` leads to, or the files
// in it. Both are absolute, and may be spelled in any way. True if that cannot be told.
bool depends_on(FileSystem& fs, const Path& path, const Path& changed);

}  // namespace waypost
