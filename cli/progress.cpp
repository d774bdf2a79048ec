#include "progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>

#include "terminal.hpp"

namespace waypost::cli {
namespace {

// Work on fewer bytes gets a bar only once it has lasted.
constexpr std::uint64_t kLongWorkBytes = 256U << 20U;
constexpr std::chrono::milliseconds kQuietTime{200};
constexpr std::chrono::milliseconds kRedrawTime{100};
constexpr const char* kEraseLine = "\r\x1b[K";

std::atomic<int> stop_signal = 0;

std::size_t terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// A signal that the shell has set to be ignored stays so.
void handle_stop_signals(void (*handler)(int)) {
  for (const int number : {SIGINT, SIGTERM}) {
    if (std::signal(number, handler) == SIG_IGN) {
      std::signal(number, SIG_IGN);
    }
  }
}

}  // namespace

ProgressBar::ProgressBar(std::string label, std::string unit)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      next_draw_(std::chrono::steady_clock::now() + kQuietTime) {
  if (is_terminal(STDERR_FILENO)) {
    scope_.emplace([this](std::uint64_t done, std::uint64_t total) { draw(done, total); });
  }
}

void ProgressBar::clear() {
  if (std::exchange(drawn_, false)) {
    std::fputs(kEraseLine, stderr);
  }
  if (scope_) {
    scope_->restart();
  }
}

void ProgressBar::draw(std::uint64_t done, std::uint64_t total) {
  constexpr std::size_t kWidth = 30;
  const auto now = std::chrono::steady_clock::now();
  if (done == total || (now < next_draw_ && (drawn_ || total < kLongWorkBytes))) {
    return;
  }
  next_draw_ = now + kRedrawTime;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  const std::string line = compose("{} {:3.0f}% [{:<{}}] {} of {}", label_, 100 * share,
                                   std::string(static_cast<std::size_t>(share * kWidth), '#'),
                                   kWidth, unit_.empty() ? size_text(done) : std::to_string(done),
                                   unit_.empty() ? size_text(total) : count_text(total, unit_));
  std::fputs((kEraseLine + line.substr(0, terminal_columns() - 1)).c_str(), stderr);
  drawn_ = true;
}

CleanStop::CleanStop()
    : interrupts_([] {
        if (stop_signal != 0) {
          throw Error("stopped by a signal");
        }
      }) {
  handle_stop_signals([](int number) { stop_signal = number; });
}

CleanStop::~CleanStop() {
  handle_stop_signals(SIG_DFL);
  if (stop_signal != 0) {
    std::raise(stop_signal);
  }
}

}  // namespace waypost::cli
