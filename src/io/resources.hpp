// The processors and memory that this process may use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace waypost {

// By the affinity mask and the control group's quota. At least 1.
std::size_t usable_cpus();

// What could be allocated without swapping or passing the control group's limit.
std::uint64_t available_memory_bytes();

}  // namespace waypost
