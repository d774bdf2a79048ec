// How a background save ended, and seeing to it that no failure goes unnoticed.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <string>

#include "waypost/pending.hpp"

namespace waypost::detail {

// From construction until `finish`, the process waits for it before exiting. If it failed and
// nobody was told, the exit status is 1.
class Outcome {
 public:
  // `label` is what is being saved, as in "step 200".
  explicit Outcome(std::string label);

  const std::string& label() const { return label_; }
  void finish(std::exception_ptr failure);

  bool is_done() const;
  // False if the time ran out.
  bool await(std::optional<Seconds> timeout) const;
  // The failure, if there is one, which now counts as told.
  std::exception_ptr take_failure();
  bool has_failed() const;
  bool has_untold_failure() const;

 private:
  const std::string label_;
  const int pid_;
  const std::uint64_t number_;
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  bool done_ = false;
  bool told_ = false;
  std::exception_ptr failure_;
};

// Waits for the saves of this process that are under way at the call, but not for later ones, which
// another thread could start for ever. Returns whether any save has failed with nobody told.
bool finish_all_saves();

// Whether `exit` is waiting for the saves.
bool is_exiting();

}  // namespace waypost::detail
