#include "io/durable.hpp"

#include <atomic>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <mutex>
#include <unordered_map>

#include "io/descriptor.hpp"
#include "io/process.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

std::string_view suffix_of(Scratch kind) {
  return kind == Scratch::File ? ".waypost-tmp" : ".waypost-txn";
}

// The folders whose names this process has synced, so that a save seldom pays for that.
class SyncedFolders {
 public:
  bool has(const Path& path, const FileInfo& info) {
    const std::lock_guard lock(mutex_);
    const auto found = inodes_.find(path.native());
    return found != inodes_.end() && found->second == info.inode;
  }

  // An empty `info` forgets the path.
  void set(const Path& path, const std::optional<FileInfo>& info) {
    const std::lock_guard lock(mutex_);
    if (inodes_.size() >= kMostFolders) {
      inodes_.clear();
    }
    if (info) {
      inodes_[path.native()] = info->inode;
    } else {
      inodes_.erase(path.native());
    }
  }

 private:
  static constexpr std::size_t kMostFolders = 4096;

  std::mutex mutex_;
  std::unordered_map<std::string, std::uint64_t> inodes_;
};

// A folder that exists may not be durable yet. The caller may have just made it, or the process
// that made it may have been killed before its sync.
void sync_old_folder(FileSystem& fs, const Path& path, const FileInfo& info) {
  const Path parent = path.has_parent_path() ? path.parent_path() : ".";
  if (parent == path || per_process<SyncedFolders>().has(path, info)) {
    return;
  }
  const auto above = fs.stat(parent, Links::Resolve);
  if (above && above->device == info.device) {  // Otherwise `path` is a mount point.
    sync_old_folder(fs, parent, *above);
    try {
      fs.sync_directory(parent);
    } catch (const IoError& error) {
      // Such a parent is somebody else's, and no reason to refuse a save.
      if (error.code() != EACCES && error.code() != EROFS && !means_unsupported(error.code())) {
        throw;
      }
    }
  }
  per_process<SyncedFolders>().set(path, info);
}

}  // namespace

void make_directories(FileSystem& fs, const Path& path) {
  if (const auto info = fs.stat(path, Links::Resolve)) {
    if (info->type != FileType::Directory) {
      throw IoError(ENOTDIR, path, "expected a folder");
    }
    sync_old_folder(fs, path, *info);
    return;
  }
  per_process<SyncedFolders>().set(path, {});  // A new folder often gets the inode of the last one.
  const Path parent = path.has_parent_path() ? path.parent_path() : ".";
  make_directories(fs, parent);
  try {
    fs.make_directory(path);
  } catch (const IoError& error) {
    if (error.code() != EEXIST) {  // Another process was quicker.
      throw;
    }
  }
  fs.sync_directory(parent);
  per_process<SyncedFolders>().set(path, fs.stat(path, Links::Resolve));
}

void remove_tree(FileSystem& fs, const Path& path) {
  const auto info = fs.stat(path, Links::Keep);
  if (info && info->type == FileType::Directory) {
    for (const std::string& name : fs.list(path)) {
      remove_tree(fs, path / name);
    }
  }
  fs.remove(path);
}

Path scratch_path(const Path& target, Scratch kind) {
  // Starts at the clock, because a restarted container gets its old process id again.
  static std::atomic<std::uint64_t> counter = static_cast<std::uint64_t>(
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1));
  const ProcessId self = this_process();
  std::string stem = target.filename().native();
  if (stem.size() > 160) {  // Leaves room for the rest within the longest name.
    stem = "long-name";
  }
  return target.parent_path() /
         compose(".{}.{:08x}-{}-{:x}{}", stem, self.machine, self.pid, counter++, suffix_of(kind));
}

bool is_scratch_name(std::string_view name, Scratch kind) {
  return name.starts_with('.') && name.ends_with(suffix_of(kind));
}

bool is_orphaned(FileSystem& fs, const Path& scratch) {
  const std::string owner = scratch.stem().extension().native();  // ".<machine>-<pid>-<counter>"
  ProcessId maker;
  if (owner.size() > 10) {
    std::from_chars(owner.data() + 1, owner.data() + 9, maker.machine, 16);
    std::from_chars(owner.data() + 10, owner.data() + owner.size(), maker.pid);
  }
  if (const auto alive = is_alive(maker); alive && !*alive) {
    return true;
  }
  const auto info = fs.stat(scratch, Links::Keep);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return info && now - std::chrono::nanoseconds(info->modified_ns) > std::chrono::hours(24);
}

ScratchGuard::~ScratchGuard() {
  try {
    if (!released_) {
      remove_tree(fs_, path_);
    }
  } catch (const IoError&) {
    // The error that brought us here matters more, and a later sweep takes what is left.
  }
}

void replace_file(FileSystem& fs, const Path& target, const Producer& produce, Scratch kind,
                  Overwrite overwrite) {
  ScratchGuard scratch(fs, scratch_path(target, kind));
  write_new_file(fs, scratch.path(), produce, overwrite == Overwrite::Yes ? target : Path());
  fs.rename(scratch.path(), target, overwrite);
  scratch.release();
  fs.sync_directory(target.parent_path());  // Until now, power loss could undo the rename.
}

std::optional<std::string> read_file(FileSystem& fs, const Path& path) {
  for (int tries = 1;; ++tries) {
    try {
      const auto source = open_source(fs, path);
      return source->read_string(0, source->size());
    } catch (const IoError& error) {
      if (error.code() == ENOENT || error.code() == ENOTDIR) {
        return std::nullopt;
      }
      // Another machine may have replaced or removed the file while it was open here.
      if (error.code() != ESTALE || tries == kTriesWhenStale) {
        throw;
      }
    }
  }
}

}  // namespace waypost
