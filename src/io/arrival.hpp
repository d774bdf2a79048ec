// Tells the writer of a save how much of its staging a device has filled so far.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <string>

namespace waypost {

// Whoever follows the copies calls `advance` any number of times, and then `finish` or `fail`, by
// when no copy may be under way. Only the first of those two calls counts. Safe from any thread.
class Arrival {
 public:
  // `label` is what is being saved. Once `is_abandoned` is true, nobody follows the copies.
  Arrival(std::string label, std::function<bool()> is_abandoned)
      : label_(std::move(label)), is_abandoned_(std::move(is_abandoned)) {}

  // The bytes before this offset are final.
  void advance(std::uint64_t offset);
  void finish() { end(nullptr); }
  template <class Failure>
  void fail(const std::string& problem) {
    end(std::make_exception_ptr(Failure(label_ + " was not saved: " + problem)));
  }

  // These two throw the failure, if there is one. Bytes that have arrived may still fail.
  void await(std::uint64_t offset);
  void await_end();
  // Waits until the staging may be used for something else. Cannot be interrupted.
  void await_silence() noexcept;

 private:
  void end(std::exception_ptr failure);

  const std::string label_;
  const std::function<bool()> is_abandoned_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t arrived_bytes_ = 0;
  bool ended_ = false;
  std::exception_ptr failure_;
};

}  // namespace waypost
