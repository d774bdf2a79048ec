// Telling this process from others.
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

// Returns nothing if the process belongs to another machine or container.
std::optional<bool> is_alive(const ProcessId& process);

// Returns 16 hex digits that no other call, in any process, is likely to get.
std::string random_id();

}  // namespace waypost
