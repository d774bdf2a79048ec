#include "store/mapping.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace waypost::shm {

Mapping::Mapping(const Descriptor& file, std::uint64_t size_bytes, Use use, const Path& path) {
  const int flags = use == Use::CopyOnWrite ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  void* start = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, flags, file.number(), 0);
  if (start == MAP_FAILED) {
    throw IoError(errno, path, "could not map shared memory");
  }
  bytes_ = {static_cast<std::byte*>(start), size_bytes};
  if (use == Use::SharedUntilFork) {
    ::madvise(start, size_bytes, MADV_DONTFORK);
    only_in_ = ::getpid();
  }
}

Mapping::~Mapping() {
  if (!is_lost_to_fork()) {  // In a child, something else may have these addresses by now.
    ::munmap(bytes_.data(), bytes_.size());
  }
}

bool Mapping::is_lost_to_fork() const { return only_in_ != 0 && only_in_ != ::getpid(); }

}  // namespace waypost::shm
