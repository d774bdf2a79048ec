#include "io/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

namespace waypost {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int> numbers;
};

OpenDescriptors& open_descriptors();

// The numbers stay taken, so that a destructor that runs in the child closes nothing else.
void disable_in_child() {
  const int inert = ::open("/", O_PATH | O_CLOEXEC);
  for (const int number : open_descriptors().numbers) {
    ::dup3(inert, number, O_CLOEXEC);
  }
  ::close(inert);
  open_descriptors().mutex.unlock();
}

OpenDescriptors& open_descriptors() {
  static auto* const instance = [] {
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); }, disable_in_child);
    return new OpenDescriptors;
  }();
  return *instance;
}

struct flock one_byte(short type, std::uint64_t at) {
  struct flock range {};
  range.l_type = type;
  range.l_start = static_cast<off_t>(at);
  range.l_len = 1;
  return range;
}

}  // namespace

// The mutex is not held across open and close, where a stalled disk would stall every fork. A child
// forked in those instants keeps its copy, so locks are taken after opening and undone explicitly.
Descriptor::Descriptor(int folder, const Path& path, int flags, mode_t mode)
    : number_(retrying_by_path(
          [&] { return ::openat(folder, path.c_str(), flags | O_CLOEXEC, mode); })) {
  if (valid()) {
    const std::lock_guard lock(open_descriptors().mutex);
    open_descriptors().numbers.insert(number_);
  }
}

Descriptor::Descriptor(const Path& path, int flags, mode_t mode)
    : Descriptor(AT_FDCWD, path, flags, mode) {}

Descriptor::Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

Descriptor::~Descriptor() {
  if (valid()) {
    {
      const std::lock_guard lock(open_descriptors().mutex);
      open_descriptors().numbers.erase(number_);
    }
    ::close(number_);
  }
}

struct stat Descriptor::status() const {
  struct stat result {};
  ::fstat(number_, &result);
  return result;
}

// Linux tells the file system of every close, and not only of the last.
bool Descriptor::flush() const {
  const int copy = ::fcntl(number_, F_DUPFD_CLOEXEC, 0);
  return copy >= 0 && ::close(copy) == 0;
}

bool Descriptor::lock_byte(short type, std::uint64_t at) const {
  struct flock range = one_byte(type, at);
  return retrying([&] { return ::fcntl(number_, F_OFD_SETLK, &range); }) == 0;
}

bool Descriptor::is_byte_locked(std::uint64_t at) const {
  struct flock range = one_byte(F_WRLCK, at);
  return ::fcntl(number_, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

}  // namespace waypost
