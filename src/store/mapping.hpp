// A mapped file of shared memory.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "io/descriptor.hpp"

namespace waypost::shm {

// A mapping keeps the locks of its descriptor after the descriptor is closed.
class Mapping {
 public:
  enum class Use : std::uint8_t {
    Shared,
    SharedUntilFork,  // A forked child does not get it.
    CopyOnWrite,
  };

  // `path` is for errors. Throws IoError.
  Mapping(const Descriptor& file, std::uint64_t size_bytes, Use use, const Path& path);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }
  bool is_lost_to_fork() const;

  template <class T>
  T& at(std::uint64_t offset) const {
    return *reinterpret_cast<T*>(&bytes_[offset]);
  }

 private:
  std::span<std::byte> bytes_;
  pid_t only_in_ = 0;
};

}  // namespace waypost::shm
