// One committed checkpoint of a run.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>

#include "waypost/errors.hpp"
#include "waypost/value.hpp"

namespace waypost {

using Metrics = std::map<std::string, double>;

// A description, true when it was made. Pass `path` to `load` for the contents.
struct Checkpoint {
  Path path;
  std::int64_t step = 0;
  Metrics metrics;
  std::chrono::system_clock::time_point time;
  std::uint64_t size = 0;  // In bytes.
  bool pinned = false;
  std::uint64_t commit = 0;  // Rises with each save of the run.
  // A trained tensor holds NaN, other than one that has at every save since the run's first.
  bool diverged = false;
  bool slim = false;  // It was rewritten with just the entries that keep rules name in `only`.

  // Reads a Dict of what the saving job recorded: its "config", its "git" commit, and "versions".
  Value info() const;
};

}  // namespace waypost
