// When a save is due: at intervals of steps or of time, and once a signal has asked the job to
// stop.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>

#include "run/stop_signals.hpp"
#include "waypost/run.hpp"

namespace waypost {

// `stop`, `stopping` and `is_asked_to_stop` are for any thread, and the rest for one at a time.
class Schedule {
 public:
  explicit Schedule(const RunOptions& options)
      : every_(options.every), signals_(std::in_place, options.stop_on) {}

  bool is_due(std::int64_t step) {
    if (is_asked_to_stop()) {
      stop();
    }
    const Seconds elapsed = Clock::now() - last_save_;
    return stopping_ || std::any_of(every_.begin(), every_.end(), [&](const Every& every) {
             return every.steps > 0 ? step > 0 && step % every.steps == 0 : elapsed >= every.time;
           });
  }
  // Whether `is_due` has reported a signal.
  bool stopping() const { return stopping_; }
  // Whether a signal has arrived, reported or not. It must not be called during `close`.
  bool is_asked_to_stop() const { return stopping_ || (signals_ && signals_->arrived()); }
  // Goes on as if `is_due` had reported a signal.
  void stop() { stopping_ = true; }

  // Intervals of time count from now.
  void restart() { last_save_ = Clock::now(); }
  // Gives the signals back to their earlier handlers.
  void close() { signals_.reset(); }

 private:
  using Clock = std::chrono::steady_clock;

  const std::vector<Every> every_;
  std::optional<StopSignals> signals_;
  std::atomic<bool> stopping_ = false;
  Clock::time_point last_save_ = Clock::now();
};

}  // namespace waypost
