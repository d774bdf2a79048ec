#include "io/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <exception>
#include <system_error>
#include <utility>
#include <vector>

#include "io/resources.hpp"

namespace waypost {
namespace {

thread_local InterruptScope* current_scope = nullptr;

class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(std::function<void()> body) {
  const BlockedSignals inherited;
  return std::thread([body = std::move(body)] {
    pthread_setname_np(pthread_self(), "waypost");
    body();
  });
}

// Memory bandwidth runs out long before a large machine's cores do.
std::size_t compute_threads() { return std::min<std::size_t>(usable_cpus(), 16); }

std::size_t disk_threads() { return std::min<std::size_t>(2 * usable_cpus(), 8); }

void parallel_for(std::size_t tasks, std::size_t threads,
                  const std::function<void(std::size_t, std::size_t)>& body) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&](std::size_t worker) {
    try {
      for (std::size_t task = next++; task < tasks && !failed; task = next++) {
        body(task, worker);
        poll_interrupt();
      }
    } catch (...) {
      if (!failed.exchange(true)) {
        failure = std::current_exception();
      }
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (std::size_t worker = 1; worker < std::min(threads, tasks); ++worker) {
      helpers.push_back(start_thread([&work, worker] { work(worker); }));
    }
  } catch (const std::system_error&) {
    // The system is out of threads, so those that started share the work.
  }
  work(0);
  for (std::thread& helper : helpers) {
    helper.join();
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(current_scope, this)) {}

InterruptScope::~InterruptScope() { current_scope = outer_; }

void poll_interrupt() {
  if (current_scope == nullptr) {
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  if (now - current_scope->last_check_ >= kPollInterval) {
    current_scope->last_check_ = now;
    current_scope->check_();
  }
}

bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const std::function<bool()>& ready, std::optional<Seconds> timeout) {
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    Seconds nap = kPollInterval;
    if (timeout) {
      const Seconds left = *timeout - (std::chrono::steady_clock::now() - start);
      if (left <= Seconds::zero()) {
        return false;
      }
      nap = std::min(nap, left);
    }
    changed.wait_for(lock, nap);
    lock.unlock();
    poll_interrupt();
    lock.lock();
  }
  return true;
}

}  // namespace waypost
