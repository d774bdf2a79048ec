// The processors and memory that this process may use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace waypost {

// The count obeys the affinity mask and the control group's quota, and is at least 1.
std::size_t usable_cpus();

// This much could be allocated without swapping or passing the control group's limit.
std::uint64_t available_memory_bytes();

}  // namespace waypost
