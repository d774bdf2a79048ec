// Telling this process from others.
#pragma once

#include <pthread.h>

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
// Differs between two machines even if they have one host name, and changes when a machine
// restarts.
std::uint32_t this_boot();

// Returns nothing if the process belongs to another machine or container.
std::optional<bool> is_alive(const ProcessId& process);

// Returns 16 hex digits that no other call, in any process, is likely to get.
std::string random_id();

// The process's one object of this type. It is never destroyed, since background threads may use it
// during exit. A forked child has none of those threads, so it starts with a new one.
template <class T>
T& per_process() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace waypost
