// Threads of the core, and waits that the caller can interrupt.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "waypost/pending.hpp"

namespace waypost {

// Starts a thread that takes no asynchronous signals, so that they reach the application's.
std::thread start_thread(std::function<void()> body);

// The first count suits work that the processor bounds, and the second work that waits for disks.
std::size_t compute_threads();
std::size_t disk_threads();

// Runs `body(task, worker)` for each task, started in order, on this thread and up to
// `threads - 1` others. `worker` is below `threads`. Rethrows the first exception once all have
// stopped. No thread outlives the call, which keeps the core safe to fork.
void parallel_for(std::size_t tasks, std::size_t threads,
                  const std::function<void(std::size_t, std::size_t)>& body);

// While it lives, long work and waits on this thread call `check` now and then, with no lock of
// the core held. It may throw to abandon them; that is how Ctrl-C gets through.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void poll_interrupt();

  std::function<void()> check_;
  std::chrono::steady_clock::time_point last_check_ = std::chrono::steady_clock::now();
  InterruptScope* outer_;
};

inline constexpr std::chrono::milliseconds kPollInterval{50};

// Calls the check of this thread's InterruptScope, if any, at most once in each kPollInterval.
void poll_interrupt();

// Waits until `ready()`, polling for interrupts. False if `timeout` passed first.
bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const std::function<bool()>& ready, std::optional<Seconds> timeout = {});

}  // namespace waypost
