// The locks of a folder. All die with their process.
#pragma once

#include <memory>
#include <optional>

#include "catalog/folder.hpp"

namespace waypost {

// Makes this the only writer. Throws BusyError, naming the holder.
// While it lives, `folder.check_identity()` holds the path to the folder that was locked.
// Where locks do not work, it warns, and can only tell writers on the same machine.
class WriterLock {
 public:
  explicit WriterLock(Folder folder);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock();

  // Whether no other writer can be at work.
  bool is_enforced() const { return lock_ != nullptr; }

 private:
  Folder folder_;
  std::unique_ptr<FileLock> lock_;
  std::unique_ptr<File> lock_file_;  // While it is open, no other file gets its inode's number.
};

// Orders pinning, holding, reporting and retiring between processes, and is held for milliseconds.
// Shared, it keeps out those who change the folder, and needs no right to write.
// Null where locks do not work. Throws BusyError after a long wait.
[[nodiscard]] std::unique_ptr<FileLock> take_short_lock(const Folder& folder,
                                                        LockMode mode = LockMode::Exclusive);

// Whether taking a lock failed because this process may not write to the folder.
bool means_read_only(const IoError& error);

// Null if the folder is read-only to this process.
template <class Take>
std::unique_ptr<FileLock> unless_read_only(const Take& take) {
  try {
    return take();
  } catch (const IoError& error) {
    if (means_read_only(error)) {
      return nullptr;
    }
    throw;
  }
}

// For the rest, the caller holds the short lock: exclusive, but for `take_hold`.

// Keeps a checkpoint from being retired. Null where locks do not work.
[[nodiscard]] std::unique_ptr<FileLock> take_hold(const Folder& folder, std::uint64_t commit);
bool is_held(const Folder& folder, std::uint64_t commit);

// Shows that a follower has got as far as `commit`, which is 0 at its start.
[[nodiscard]] std::unique_ptr<FileLock> take_place(const Folder& folder, std::uint64_t commit);
// The place of the living follower that is furthest behind, if there is one.
std::optional<std::uint64_t> last_place(const Folder& folder);
// Removes the places that nobody has any more.
void sweep_places(const Folder& folder);

}  // namespace waypost
