// File descriptors that forked children do not keep.
#pragma once

#include <cerrno>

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

// Data workers are forked at any time and live long. With our descriptors they would hold a dead
// trainer's locks, and the space of retired checkpoints, so in a child each one becomes unusable.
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

 private:
  int number_;
};

}  // namespace waypost
