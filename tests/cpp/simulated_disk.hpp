// A file system in memory that keeps no more than it has promised:
// - A file's contents last only once the file is synced. Until then each write may be dropped or
//   torn, whatever becomes of the others. A sync that fails may lose them for good.
// - A name lasts only once its folder is synced. Until then each change of a name may be dropped,
//   whatever becomes of the others. A rename within one folder is atomic. Between two folders, it
//   is a change to each.
// - A file that is renamed and removed may come back under its old name, with its blocks reused.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "io/file_system.hpp"

namespace waypost {

enum class Fate : std::uint8_t { Dropped, Kept, Torn };

// The first part of a path names a mount point, and every mount point shows the same files.
class SimulatedDisk final : public FileSystem {
 public:
  SimulatedDisk();
  // What the next process finds after a kill: all that was written, synced or not, and no locks.
  SimulatedDisk(const SimulatedDisk& other);
  SimulatedDisk& operator=(const SimulatedDisk&) = delete;

  // `decide` is asked about each unsynced change, and is told whether that was the last one made.
  // A torn write keeps a part that `seed` chooses; a name cannot be torn, and is kept.
  SimulatedDisk after_power_cut(const std::function<Fate(bool newest)>& decide,
                                std::uint32_t seed) const;
  // As Linux does when a sync fails: they can still be read, but no later sync writes them.
  void lose_unsynced_writes(const Path& path);
  // As a failing disk does: durably, and with no change to the file's size or time.
  void flip_bit(const Path& path, std::size_t offset);

  // Rises with each change or sync.
  std::uint64_t version() const;
  // Every name and size, and where files are torn. Leaves out what differs from one process to
  // the next, so that a state that is reached twice need be checked only once.
  std::string outline() const;
  // The same, with what is not synced yet.
  std::string outline_with_unsynced() const;

  std::unique_ptr<File> open(const Path& path, OpenMode mode) override;
  std::optional<FileInfo> stat(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& directory) override;
  void make_directory(const Path& path) override;
  void rename(const Path& from, const Path& to, Overwrite overwrite) override;
  void remove(const Path& path) override;
  void symlink(const Path& target, const Path& link) override;
  Path read_link(const Path& link) override;
  void sync_directory(const Path& path) override;
  std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t slot, LockMode mode) override;

 private:
  class OpenFile;
  class Lock;
  using Inode = std::size_t;
  static constexpr Inode kNone = 0;
  static constexpr Inode kRoot = 1;

  struct Node {
    FileType type = FileType::Regular;
    std::string bytes{};  // Or a link's target.
    std::string durable_bytes{};
    std::map<std::string, Inode> names{};
    std::map<std::string, Inode> durable_names{};
    std::int64_t modified_ns = 0;  // In 1970, so that leftovers count as those of a dead process.
    std::string tears{};
  };
  // A write to a file, or an atomic change to names in a folder.
  struct Change {
    Inode inode = kNone;
    std::vector<std::pair<std::string, Inode>> names{};
    std::uint64_t offset = 0;
    std::string bytes{};
  };
  struct Place {
    Inode folder = kNone;
    std::string name;
    Inode inode = kNone;
  };

  Place find(const Path& path, Links links) const;
  Inode existing(const Path& path, FileType type) const;
  Inode create(const Path& path, FileType type, const std::string& bytes = {});
  Inode open_inode(const Path& path, OpenMode mode);
  Node& edit(Inode inode);
  void change(Change made);
  void sync(Inode inode);
  static void apply(const Change& made, std::string& bytes, std::map<std::string, Inode>& names);
  std::string outline_of(Inode inode) const;

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Node>> nodes_;  // Shared between copies until one is edited.
  std::vector<std::shared_ptr<const Change>> unsynced_;
  std::uint64_t version_ = 0;
  std::map<std::pair<Inode, std::uint64_t>, int> locks_;  // Sharers, or -1 if exclusive.
};

// A name without the part that makes it unique, if it has one. Empty for a claim on a local disk.
std::string without_scratch_id(const std::string& name);

}  // namespace waypost
