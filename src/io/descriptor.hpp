// File descriptors that forked children do not keep.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <cstdint>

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

// A Descriptor becomes unusable in a forked child. Data workers are forked at any time and live
// long, and would otherwise hold a dead trainer's locks and the space of retired checkpoints.
class Descriptor {
 public:
  // On failure the result is not valid, and errno says why.
  Descriptor(const Path& path, int flags);
  // `path` is relative to the open `folder`.
  Descriptor(int folder, const Path& path, int flags);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  bool valid() const { return number_ >= 0; }
  int number() const { return number_; }
  // A failure gives all zeros, and so a file that has no links.
  struct stat status() const;
  // Sets or clears the open-file-description lock on one byte, which unlike a classic lock also
  // excludes this process's own threads. Never waits. Returns false, with errno set, on failure.
  bool lock_byte(short type, std::uint64_t at) const;
  // Whether another descriptor has that byte locked, or may have.
  bool is_byte_locked(std::uint64_t at) const;

 private:
  int number_;
};

}  // namespace waypost
