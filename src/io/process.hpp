// This process: who it is, and what it may use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace waypost {

struct ProcessId {
  std::uint32_t machine = 0;  // A hash of the host and the process-id namespace.
  int pid = 0;
};

ProcessId this_process();
std::string host_name();

// Nothing if the process belongs to another machine or container.
std::optional<bool> is_alive(const ProcessId& process);

// By the affinity mask and the control group's quota. At least 1.
std::size_t usable_cpus();

// What could be allocated without swapping or passing the control group's limit.
std::uint64_t available_memory_bytes();

// 16 hex digits that no other call, in any process, is likely to get.
std::string random_id();

}  // namespace waypost
