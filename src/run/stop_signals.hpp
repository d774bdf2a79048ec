// Turns signals into a flag that the training loop reads at a step boundary.
#pragma once

#include <span>
#include <utility>
#include <vector>

namespace waypost {

// Handles the signals while it lives, and then puts the earlier handlers back. So does a forked
// child, which could otherwise not be terminated.
class StopSignals {
 public:
  // Throws UsageError for a signal that cannot be handled this way.
  static void check(std::span<const int> signals);

  explicit StopSignals(std::span<const int> signals);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  bool arrived() const;

 private:
  std::vector<std::pair<std::size_t, unsigned>> counts_at_start_;
};

}  // namespace waypost
