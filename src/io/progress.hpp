// Telling the caller how far long work has come.
#pragma once

#include <cstdint>
#include <functional>

namespace waypost {

// While it lives, long work that this thread starts calls `show(done, total)`, in bytes and on this
// thread. The total grows as more work becomes known.
class ProgressScope {
 public:
  explicit ProgressScope(std::function<void(std::uint64_t, std::uint64_t)> show);
  ProgressScope(const ProgressScope&) = delete;
  ProgressScope& operator=(const ProgressScope&) = delete;
  ~ProgressScope();

  void restart() { done_ = total_ = 0; }

 private:
  friend void expect_work(std::uint64_t size_bytes);
  friend void finish_work(std::uint64_t size_bytes);

  std::function<void(std::uint64_t, std::uint64_t)> show_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
  ProgressScope* outer_;
};

// These tell this thread's ProgressScope, if it has one.
void expect_work(std::uint64_t size_bytes);
void finish_work(std::uint64_t size_bytes);

}  // namespace waypost
