// A mutex for calls that can wait long.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "io/threads.hpp"
#include "waypost/errors.hpp"

namespace waypost {

// Waiting for it can be interrupted. A signal handler that re-enters gets an error, not a deadlock.
class InterruptibleMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    if (holder_ == std::this_thread::get_id()) {
      throw UsageError(
          "this call interrupted a save or resume on the same thread; in a signal handler, only "
          "set a flag, as stop_on does");
    }
    wait_until(released_, lock, [&] { return holder_ == std::thread::id(); });
    holder_ = std::this_thread::get_id();
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    holder_ = std::thread::id();
    released_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::thread::id holder_;
};

}  // namespace waypost
