// Shows other machines that this process lives, by renewing the time of some files.
#pragma once

#include <chrono>

#include "io/file_system.hpp"

namespace waypost {

inline constexpr std::chrono::seconds kHeartbeatInterval{2};

// Touches `path` once in each interval, until the result is destroyed. One thread serves the whole
// process, and ends when it has nothing to touch. `fs` must never be destroyed.
std::unique_ptr<FileLock> start_heartbeat(FileSystem& fs, const Path& path);

}  // namespace waypost
