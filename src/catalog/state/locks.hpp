// The locks of a folder. All die with their process.
//
//   The writer's lock  belongs to the one process that may commit.
//   The metadata lock  orders what may happen beside the writer: pinning, holding, reporting,
//                      moving the links and retiring. It is held for milliseconds.
//   A hold             keeps one checkpoint from being retired while somebody reads it.
//   A place            shows how far a follower has got, so that what lies ahead waits for it.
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

// A function that takes one as a parameter must be called with it held. Where locks do not work, it
// holds nothing. The folder must outlive it.
class MetadataLock {
 public:
  enum class Purpose : std::uint8_t {
    Change,
    Hold,    // Shared with others who hold. Without the right to write, it holds nothing.
    DryRun,  // Creates no file. Without the right to write, it holds nothing.
  };

  // Throws BusyError after a long wait.
  explicit MetadataLock(const Folder& folder, Purpose purpose = Purpose::Change);

  const Folder& folder() const { return folder_; }
  bool is_enforced() const { return lock_ != nullptr; }

 private:
  const Folder& folder_;
  std::unique_ptr<FileLock> lock_;
};

// Whether taking a lock failed because this process may not write to the folder.
bool means_read_only(const IoError& error);

// Null unless the metadata lock is enforced.
[[nodiscard]] std::unique_ptr<FileLock> take_hold(const MetadataLock& lock, std::uint64_t commit);
bool is_held(const MetadataLock& lock, std::uint64_t commit);

// `commit` is 0 for a follower at its start. Also removes the places that nobody has any more.
[[nodiscard]] std::unique_ptr<FileLock> take_place(const MetadataLock& lock, std::uint64_t commit);
// The place of the living follower that is furthest behind, if there is one.
std::optional<std::uint64_t> last_place(const MetadataLock& lock);

}  // namespace waypost
