#include "run/save/outcome.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <utility>

#include "io/process.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost::detail {
namespace {

struct Tally {
  std::mutex mutex;
  std::condition_variable changed;
  std::uint64_t begun = 0;          // Saves are numbered from 1, in the order of their start.
  std::set<std::uint64_t> running;  // By number.
  int untold = 0;

  std::uint64_t begin() {
    const std::lock_guard lock(mutex);
    running.insert(++begun);
    return begun;
  }

  void end(std::uint64_t number) {
    const std::lock_guard lock(mutex);
    running.erase(number);
    changed.notify_all();
  }

  void add_untold(int more) {
    const std::lock_guard lock(mutex);
    untold += more;
  }
};

std::atomic<bool> exiting = false;

void finish_at_exit() {
  exiting = true;
  if (finish_all_saves()) {
    std::fputs("waypost: exiting with status 1, because a save failed\n", stderr);
    std::fflush(nullptr);
    std::_Exit(1);
  }
}

Tally& tally() {
  [[maybe_unused]] static const int at_exit = std::atexit(finish_at_exit);
  return per_process<Tally>();
}

}  // namespace

Outcome::Outcome(std::string label)
    : label_(std::move(label)), pid_(::getpid()), number_(tally().begin()) {}

void Outcome::finish(std::exception_ptr failure) {
  const std::uint64_t number = number_;  // A waiter may destroy this object once it is done.
  tally().add_untold(failure ? 1 : 0);
  {
    const std::lock_guard lock(mutex_);
    failure_ = std::move(failure);
    done_ = true;
    finished_.notify_all();
  }
  tally().end(number);
}

bool Outcome::is_done() const {
  const std::lock_guard lock(mutex_);
  return done_;
}

bool Outcome::await(std::optional<Seconds> timeout) const {
  if (pid_ != ::getpid()) {
    fail<UsageError>("only the process that saves {} can wait for it", label_);
  }
  std::unique_lock lock(mutex_);
  return wait_until(
      finished_, lock, [&] { return done_; }, timeout);
}

std::exception_ptr Outcome::take_failure() {
  const std::lock_guard lock(mutex_);
  if (failure_ && !std::exchange(told_, true)) {
    tally().add_untold(-1);
  }
  return failure_;
}

bool Outcome::has_failed() const {
  const std::lock_guard lock(mutex_);
  return failure_ != nullptr;
}

bool Outcome::has_untold_failure() const {
  const std::lock_guard lock(mutex_);
  return failure_ && !told_;
}

bool finish_all_saves() {
  std::unique_lock lock(tally().mutex);
  const std::uint64_t last = tally().begun;
  wait_until(tally().changed, lock,
             [&] { return tally().running.empty() || *tally().running.begin() > last; });
  return tally().untold > 0;
}

bool is_exiting() { return exiting; }

bool is_done(const Outcome& outcome) { return outcome.is_done(); }

void wait_for(Outcome& outcome, std::optional<Seconds> timeout) {
  if (!outcome.await(timeout)) {
    fail<TimeoutError>("{} is not durable yet; the save goes on, so wait again", outcome.label());
  }
  if (const auto failure = outcome.take_failure()) {
    std::rethrow_exception(failure);
  }
}

}  // namespace waypost::detail
