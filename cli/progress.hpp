// What goes with long work: a progress bar, and stopping cleanly on a signal.
#pragma once

#include <chrono>
#include <string>

#include "io/progress.hpp"
#include "io/threads.hpp"

namespace waypost::cli {

// Shows the work of this thread, on standard error, if that is a terminal and the work lasts.
class ProgressBar {
 public:
  // Work is in bytes, unless `unit` names what it counts, as "folder" does.
  explicit ProgressBar(std::string label, std::string unit = {});
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  // Makes way for other output. Further work starts a new bar.
  void clear();

 private:
  void draw(std::uint64_t done, std::uint64_t total);

  std::string label_;
  std::string unit_;
  std::chrono::steady_clock::time_point next_draw_;
  bool drawn_ = false;
  std::optional<ProgressScope> scope_;
};

// While it lives, SIGINT and SIGTERM unwind the work, so that it removes its unfinished file.
// On destruction the process then dies of that signal.
class CleanStop {
 public:
  CleanStop();
  CleanStop(const CleanStop&) = delete;
  CleanStop& operator=(const CleanStop&) = delete;
  ~CleanStop();

 private:
  InterruptScope interrupts_;
};

}  // namespace waypost::cli
