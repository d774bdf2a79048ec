#include "io/arrival.hpp"

#include <limits>
#include <utility>

#include "io/threads.hpp"
#include "waypost/errors.hpp"

namespace waypost {

void Arrival::advance(std::uint64_t offset) {
  const std::lock_guard lock(mutex_);
  arrived_bytes_ = offset;
  changed_.notify_all();
}

void Arrival::end(std::exception_ptr failure) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(ended_, true)) {
    failure_ = std::move(failure);
    changed_.notify_all();
  }
}

void Arrival::await(std::uint64_t offset) {
  std::unique_lock lock(mutex_);
  const auto is_there = [&] { return ended_ || arrived_bytes_ >= offset; };
  wait_until(changed_, lock, [&] { return is_there() || is_abandoned_(); });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (!is_there()) {
    throw Error(label_ + " was not saved: the process exited during its copy from the device");
  }
}

void Arrival::await_end() { await(std::numeric_limits<std::uint64_t>::max()); }

void Arrival::await_silence() noexcept {
  std::unique_lock lock(mutex_);
  while (!ended_ && !is_abandoned_()) {
    changed_.wait_for(lock, kPollInterval);
  }
}

}  // namespace waypost
