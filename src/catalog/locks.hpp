// The locks of a folder. All die with their process.
#pragma once

#include <memory>

#include "catalog/folder.hpp"

namespace waypost {

// Makes this the only writer. Throws BusyError, naming the holder.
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
};

// Orders pinning and retiring between processes, and is held for milliseconds.
// Null where locks do not work. Throws BusyError after a long wait.
[[nodiscard]] std::unique_ptr<FileLock> take_short_lock(const Folder& folder);

}  // namespace waypost
