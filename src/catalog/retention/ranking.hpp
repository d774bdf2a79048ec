// Which checkpoint is better. A score is the value of the metric that a Best rule names.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "catalog/entry.hpp"

namespace waypost {

// NaN if the metric is missing.
double score_of(const Metrics& metrics, const Best& rule);

// False if either is NaN.
inline bool is_better(double score, double other, Mode mode) {
  return mode == Mode::Min ? score < other : score > other;
}

struct Scored {
  double score = 0;
  std::int64_t step = kNoStep;
};

// Their positions, best first, without those whose score is NaN. A tie goes to the earlier save,
// or else to the later step and then the later save.
std::vector<std::size_t> rank(std::span<const Scored> oldest_first, Mode mode,
                              bool later_step_wins);
std::vector<const Entry*> rank(Entries oldest_first, const Best& rule,
                               const Convention& convention);
// For choosing the best: the same without the diverged, unless all have.
std::vector<const Entry*> rank_past_divergence(Entries oldest_first, const Best& rule,
                                               const Convention& convention);

inline const char* mode_text(Mode mode) { return mode == Mode::Min ? "min" : "max"; }

}  // namespace waypost
