// Frees the reference cycles that real files hold, which counting alone would leak.
#pragma once

#include <vector>

#include "waypost/value.hpp"

namespace waypost {

// On destruction, empties each node that is reachable from a watched one and from nothing outside.
// A cycle that is still referred to then stays intact, and is never freed.
class CycleGuard {
 public:
  CycleGuard() = default;
  CycleGuard(CycleGuard&&) = default;
  CycleGuard& operator=(CycleGuard&&) = default;
  ~CycleGuard();

  // Every cycle must pass through a watched node.
  void watch(Value node) { watched_.push_back(std::move(node)); }

  void absorb(CycleGuard& other) {
    watched_.insert(watched_.end(), other.watched_.begin(), other.watched_.end());
    other.watched_.clear();
  }

  // Returns `root`, with this guard living until its last copy is gone.
  Value attach_to(Value root) &&;

 private:
  std::vector<Value> watched_;
};

}  // namespace waypost
