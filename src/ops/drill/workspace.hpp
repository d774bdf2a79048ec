// The drill's scratch folder: the job's runs, its output, and copies of checkpoints to compare
// with.
//
// A copy is made of hard links where the file system has them, so it takes no room while the job
// keeps the checkpoint, and the job's own keep rules cannot take it away.
#pragma once

#include <cstddef>

#include "run/drill/channel.hpp"

namespace waypost::drill {

// All members throw IoError.
class Workspace {
 public:
  // Makes a new folder under TMPDIR, which the destructor removes.
  Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  const Path& path() const { return path_; }
  Path output() const { return path_ / "output"; }
  Channel& channel() { return channel_; }

  // Removes the job's runs, for a new trial.
  void clear_runs();
  // Makes the copy with this number, in place of any earlier one, and returns its path.
  Path keep_copy(const Path& checkpoint, std::size_t number);
  // Throws Error unless `count` more checkpoints of this one's size fit.
  void require_room(const Path& checkpoint, std::size_t count) const;

 private:
  Path path_;
  Channel channel_;
};

}  // namespace waypost::drill
