// One budget for the copies of state that all processes on a machine hold.
//
// Free memory alone cannot be the test, since ranks ask at the same moment, before any has touched
// a page. So a process locks as many bytes as it needs in the kernel's file for each limit that
// binds it: the machine's, and those of its control groups. Locks end with the process.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "io/descriptor.hpp"
#include "io/resources.hpp"

namespace waypost {

// A share of the budget, until it is destroyed.
struct MemoryClaim {
  MemoryClaim() = default;
  MemoryClaim(const MemoryClaim&) = delete;
  MemoryClaim& operator=(const MemoryClaim&) = delete;

  std::vector<Descriptor> locks;
};

// A copy this small is always allowed, so that small saves can queue behind a slow sync.
inline constexpr std::uint64_t kAlwaysAllowedBytes = 8U << 20U;

// Returns null if all claims together would take more than half of what any limit leaves free.
std::shared_ptr<MemoryClaim> claim_within(std::uint64_t size_bytes,
                                          std::span<const MemoryLimit> limits);

// Whether a copy of this size may be made. A limit that the user has set replaces the budget.
std::shared_ptr<MemoryClaim> claim_memory(std::uint64_t size_bytes,
                                          std::optional<std::uint64_t> limit_bytes);

}  // namespace waypost
