// Keep rules. A checkpoint stays while any rule wants it. Constructors throw UsageError.
//
// A rule with names in `only` needs just those top-level entries. A checkpoint that only such rules
// keep is rewritten without the rest, and is then slim.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "waypost/pending.hpp"

namespace waypost {

// Keeps the `n` newest checkpoints.
struct Last {
  explicit Last(std::int64_t count, const std::vector<std::string>& entries = {});
  bool operator==(const Last&) const = default;

  std::int64_t n;
  std::vector<std::string> only;
};

enum class Mode : std::uint8_t { Min, Max };

// Keeps the `n` best by a metric. NaN or a missing metric is never best; ties go to the
// earlier.
struct Best {
  Best(std::int64_t count, std::string metric_name, Mode direction,
       const std::vector<std::string>& entries = {});
  bool operator==(const Best&) const = default;

  std::int64_t n;
  std::string metric;
  Mode mode;
  std::vector<std::string> only;
};

// An interval of steps or of time. As a keep rule, it keeps the first save in each interval.
struct Every {
  explicit Every(std::int64_t step_count, const std::vector<std::string>& entries = {});
  explicit Every(Seconds duration, const std::vector<std::string>& entries = {});
  bool operator==(const Every&) const = default;

  std::int64_t steps = 0;  // One of these two is zero.
  Seconds time{0};
  std::vector<std::string> only;
};

using KeepRule = std::variant<Last, Best, Every>;

}  // namespace waypost
