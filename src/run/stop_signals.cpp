#include "run/stop_signals.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "value/messages.hpp"

namespace waypost {
namespace {

struct Slot {
  std::atomic<unsigned> count;
  int users;
  struct sigaction earlier;
};

std::array<Slot, NSIG> slots{};
std::mutex slots_mutex;

void count_signal(int signal) { ++slots[static_cast<std::size_t>(signal)].count; }

bool is_ours(std::size_t signal) {
  struct sigaction current {};
  sigaction(static_cast<int>(signal), nullptr, &current);
  return current.sa_handler == count_signal;
}

void restore(std::size_t signal) {
  if (is_ours(signal)) {  // The application may have installed its own since.
    sigaction(static_cast<int>(signal), &slots[signal].earlier, nullptr);
  }
}

void restore_in_child() {
  for (std::size_t signal = 1; signal < slots.size(); ++signal) {
    if (std::exchange(slots[signal].users, 0) > 0) {
      restore(signal);
    }
  }
  slots_mutex.unlock();
}

}  // namespace

void StopSignals::check(std::span<const int> signals) {
  constexpr std::array kUnfit = {SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  for (const int signal : signals) {
    struct sigaction current {};
    if (std::find(kUnfit.begin(), kUnfit.end(), signal) != kUnfit.end() || signal <= 0 ||
        sigaction(signal, nullptr, &current) != 0) {
      fail<UsageError>("stop_on cannot handle signal {}; the usual ones are SIGTERM and SIGUSR1",
                       signal);
    }
  }
}

StopSignals::StopSignals(std::span<const int> signals) {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_atfork([] { slots_mutex.lock(); }, [] { slots_mutex.unlock(); }, restore_in_child);
  });
  const std::lock_guard lock(slots_mutex);
  for (const int signal : signals) {
    const auto index = static_cast<std::size_t>(signal);
    Slot& slot = slots[index];
    counts_at_start_.emplace_back(index, slot.count.load());
    ++slot.users;
    if (!is_ours(index)) {
      struct sigaction action {};
      action.sa_handler = count_signal;
      action.sa_flags = SA_RESTART;
      sigaction(signal, &action, &slot.earlier);
    }
  }
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(slots_mutex);
  for (const auto& [signal, count] : counts_at_start_) {
    if (--slots[signal].users == 0) {
      restore(signal);
    }
  }
}

bool StopSignals::arrived() const {
  return std::any_of(counts_at_start_.begin(), counts_at_start_.end(),
                     [](const auto& each) { return slots[each.first].count != each.second; });
}

}  // namespace waypost
