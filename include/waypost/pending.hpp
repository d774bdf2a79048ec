// A save that goes on in the background.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

namespace waypost {

using Seconds = std::chrono::duration<double>;

namespace detail {
class Outcome;
bool is_done(const Outcome& outcome);
void wait_for(Outcome& outcome, std::optional<Seconds> timeout);
}  // namespace detail

// Safe to copy and to use from any thread. Dropping it does not cancel the save.
template <class Result>
class Pending {
 public:
  Pending(std::shared_ptr<detail::Outcome> outcome, std::shared_ptr<const Result> result)
      : outcome_(std::move(outcome)), result_(std::move(result)) {}

  // Whether `wait` would return or throw at once.
  bool done() const { return detail::is_done(*outcome_); }

  // Returns once the save is durable. Throws the save's failure, or TimeoutError.
  Result wait(std::optional<Seconds> timeout = {}) const {
    detail::wait_for(*outcome_, timeout);
    return *result_;
  }

 private:
  std::shared_ptr<detail::Outcome> outcome_;
  std::shared_ptr<const Result> result_;
};

}  // namespace waypost
