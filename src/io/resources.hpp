// The processors and memory that this process may use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "waypost/errors.hpp"

namespace waypost {

// The count obeys the affinity mask and the control group's quota, and is at least 1.
std::size_t usable_cpus();

struct MemoryLimit {
  Path file;                 // Where the kernel states it.
  std::uint64_t free_bytes;  // This much could be allocated without swapping or passing it.
};

// That of the machine, and those of this process's control groups.
std::vector<MemoryLimit> memory_limits();

}  // namespace waypost
