// The likely causes of what a drill has seen, worded for someone who is new to resuming.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/difference.hpp"
#include "ops/drill/noise.hpp"
#include "run/drill/channel.hpp"

namespace waypost::drill {

using Causes = std::vector<std::string>;

// A checkpoint that a restarted job saved, and that differs from the unbroken job's.
struct Divergence {
  std::vector<Change> changes;  // Without the noise.
  const Noise& noise;
  Path restarted;
  // The unbroken job's checkpoints of the same run: this one, its first, and its neighbours.
  Path unbroken;
  Path first;
  std::optional<Path> previous;
  std::optional<Path> next;
  std::size_t exact_restarts = 0;  // Those before the last restart.
  bool is_delayed = false;         // Whether the first save after the restart was exact.
};

// Reads the checkpoints, and throws what `compare_files` does.
Causes explain_divergence(const Divergence& divergence);

// For two unbroken trials that differ in `changes`.
Causes explain_unrepeated(const std::vector<Change>& changes);

// Returns why a restarted job did not go on from `last_step` of the scratch run, or nothing if its
// resume was in order. `resume` is null if it made none.
std::optional<std::string> explain_missed_resume(const Event* resume, std::int64_t last_step);

// For a job that resumed from `last_step`, and then saved `step`, which the unbroken job did not.
std::string explain_wrong_step(std::int64_t last_step, std::int64_t step);

}  // namespace waypost::drill
