#include "io/progress.hpp"

#include <algorithm>
#include <utility>

namespace waypost {
namespace {

thread_local ProgressScope* current_progress = nullptr;

}  // namespace

ProgressScope::ProgressScope(std::function<void(std::uint64_t, std::uint64_t)> show)
    : show_(std::move(show)), outer_(std::exchange(current_progress, this)) {}

ProgressScope::~ProgressScope() { current_progress = outer_; }

void expect_work(std::uint64_t size_bytes) {
  if (current_progress != nullptr) {
    current_progress->total_ += size_bytes;
  }
}

void finish_work(std::uint64_t size_bytes) {
  if (ProgressScope* scope = current_progress) {
    scope->done_ = std::min(scope->done_ + size_bytes, scope->total_);
    scope->show_(scope->done_, scope->total_);
  }
}

}  // namespace waypost
