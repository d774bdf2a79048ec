// File descriptors that forked children do not keep.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <thread>

#include "waypost/errors.hpp"

namespace waypost {

// Repeats a system call that a signal interrupted.
template <class Call>
auto retrying(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) {
    result = call();
  }
  return result;
}

// On NFS and gcsfuse, ESTALE means that a name now leads to another file than this machine knew,
// and that the call did nothing. Looking the name up again cures that, given a moment.
inline constexpr int kTriesWhenStale = 5;
inline void pause_when_stale(int tries) {
  std::this_thread::sleep_for(std::chrono::milliseconds(1 << tries));
}

// As `retrying`, for a call that takes a path. An open descriptor that is stale stays so.
template <class Call>
auto retrying_by_path(const Call& call) {
  auto result = retrying(call);
  for (int tries = 1; result < 0 && errno == ESTALE && tries < kTriesWhenStale; ++tries) {
    pause_when_stale(tries);
    result = retrying(call);
  }
  return result;
}

// A Descriptor becomes unusable in a forked child. Data workers are forked at any time and live
// long, and would otherwise hold a dead trainer's locks and the space of retired checkpoints.
class Descriptor {
 public:
  // On failure the result is not valid, and errno says why. `mode` is for a file that is created.
  Descriptor(const Path& path, int flags, mode_t mode = DEFFILEMODE);
  // `path` is relative to the open `folder`.
  Descriptor(int folder, const Path& path, int flags, mode_t mode = DEFFILEMODE);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  bool valid() const { return number_ >= 0; }
  int number() const { return number_; }
  // A failure gives all zeros, and so a file that has no links.
  struct stat status() const;
  // Has the file system do what it does when the descriptor is closed, and leaves it open. Returns
  // false, with errno set, on failure.
  bool flush() const;
  // Sets or clears the open-file-description lock on one byte, which unlike a classic lock also
  // excludes this process's own threads. Never waits. Returns false, with errno set, on failure.
  bool lock_byte(short type, std::uint64_t at) const;
  // Whether another descriptor has that byte locked, or may have.
  bool is_byte_locked(std::uint64_t at) const;

 private:
  int number_;
};

}  // namespace waypost
