// Measures what a run's saves cost, and tells when the next one fits into a share of the time.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "run/save/outcome.hpp"
#include "waypost/run.hpp"

namespace waypost {

// Safe from any thread.
class CostMeter {
 public:
  // A save has been handed to the writer, or has been written while the caller waited.
  void note_submitted(std::shared_ptr<detail::Outcome> outcome);
  // Time for which the loop could not train. It counts toward the save that was submitted last.
  void note_blocked(Seconds time);
  void note_written(std::uint64_t size_bytes, Seconds time);
  // The time stands still from now on.
  void close();

  Stats stats() const;
  // Whether the last save is written, and enough training has followed it for its cost to be this
  // share of the time.
  bool has_paid_for_last_save(const Overhead& overhead) const;

 private:
  using Clock = std::chrono::steady_clock;

  mutable std::mutex mutex_;
  Stats stats_;  // Its count is of the saves that are not in `outcomes_`.
  std::vector<std::shared_ptr<detail::Outcome>> outcomes_;
  const Clock::time_point opened_ = Clock::now();
  std::optional<Clock::time_point> closed_;
  Clock::time_point last_save_;
  std::deque<Seconds> recent_costs_;  // Oldest first.
};

}  // namespace waypost
