// The lock of the one process that may commit to a folder: a file lock together with a claim.
#pragma once

#include "catalog/state/claims.hpp"

namespace waypost {

// Makes this the only writer. Throws BusyError, naming the holder. If the last writer was killed on
// another machine a moment ago, this waits for its claim to lapse.
// While it lives, `folder.check_identity()` holds the path to the folder that was locked.
class WriterLock {
 public:
  explicit WriterLock(Folder folder);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock();

  // Whether no other writer can be at work.
  bool is_enforced() const;
  // Whether the last writer may have been taken for dead while it still lives.
  bool has_replaced_another() const { return replaced_another_; }

  // Makes the claim if it is missing, as after a full disk, and returns whether it did. Another
  // writer may have come and gone meanwhile. Throws IoError if one is there.
  bool restore_claim();
  // For when another writer has been at work. Throws IoError, and so does every later change.
  void give_way();

 private:
  void write_name();

  Folder folder_;
  std::unique_ptr<FileLock> lock_;
  bool locks_work_ = false;
  std::unique_ptr<Claim> claim_;
  bool replaced_another_ = false;
  bool has_warned_ = false;
  std::unique_ptr<File> lock_file_;  // While it is open, no other file gets its inode's number.
};

// Whether the last process to become the writer, and not to let go, is this one.
bool is_writer_this_process(const Folder& folder);

}  // namespace waypost
