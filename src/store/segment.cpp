#include "store/segment.hpp"

#include <fcntl.h>

#include <algorithm>

namespace waypost::shm {
namespace {

constexpr std::uint64_t kPinByte = 0;
constexpr std::uint64_t kClaimByte = 1;

bool lock_byte(const Descriptor& file, short type, std::uint64_t at, const Path& path) {
  if (file.lock_byte(type, at)) {
    return true;
  }
  if (errno != EAGAIN && errno != EACCES) {
    throw IoError(errno, path, "could not lock shared memory");
  }
  return false;
}

// Not valid if the file is gone.
Descriptor open_segment(const Home& home, const std::string& file, int flags) {
  Descriptor opened = home.open(file, flags);
  if (!opened.valid() && (errno != ENOENT || (flags & O_CREAT) != 0)) {
    throw IoError(errno, home.path(), "could not open shared memory");
  }
  return opened;
}

Claim claim_opened(const Home& home, const Descriptor& file) {
  if (!file.valid() || !lock_byte(file, F_WRLCK, kClaimByte, home.path()) ||
      file.status().st_nlink == 0) {
    return nullptr;
  }
  return std::make_unique<Mapping>(file, 1, Mapping::Use::SharedUntilFork, home.path());
}

std::shared_ptr<Mapping> map_whole(const Home& home, const Descriptor& file, Mapping::Use use) {
  return std::make_shared<Mapping>(file, file.status().st_size, use, home.path());
}

}  // namespace

Claim claim_segment(const Home& home, const std::string& file) {
  return claim_opened(home, open_segment(home, file, O_RDWR));
}

Claim create_segment(const Home& home, const std::string& file, std::uint64_t size_bytes) {
  const Descriptor created = open_segment(home, file, O_RDWR | O_CREAT | O_EXCL);
  Claim claim = claim_opened(home, created);
  // In steps, because a signal undoes the call that it interrupts, and timers send many.
  constexpr std::uint64_t kStepBytes = 2U << 20U;
  for (std::uint64_t at = 0; claim && at < size_bytes; at += kStepBytes) {
    const auto length = static_cast<off_t>(std::min(kStepBytes, size_bytes - at));
    const auto start = static_cast<off_t>(at);
    if (retrying([&] { return ::fallocate(created.number(), 0, start, length); }) != 0) {
      const int code = errno;
      home.remove(file);
      throw IoError(code, home.path(),
                    "could not reserve " + std::to_string(size_bytes) + " bytes of shared memory");
    }
  }
  return claim;
}

std::shared_ptr<Mapping> share_segment(const Home& home, const std::string& file) {
  const Descriptor opened = open_segment(home, file, O_RDWR);
  return opened.valid() ? map_whole(home, opened, Mapping::Use::Shared) : nullptr;
}

std::shared_ptr<Mapping> pin_segment(const Home& home, const std::string& file) {
  const Descriptor opened = open_segment(home, file, O_RDONLY);
  // A writer renames and then looks for pins. We pin and then look for the name, so one of us
  // sees the other.
  if (!opened.valid() || !lock_byte(opened, F_RDLCK, kPinByte, home.path()) ||
      !home.contains(file)) {
    return nullptr;
  }
  return map_whole(home, opened, Mapping::Use::CopyOnWrite);
}

bool is_pinned(const Descriptor& file) { return file.is_byte_locked(kPinByte); }

}  // namespace waypost::shm
