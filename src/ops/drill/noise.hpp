// Noise is what differs between two unbroken trials, such as a wall-clock time or a generator that
// nothing seeds or uses. It says nothing about a resume, so comparisons leave it out. But if the
// weights are noise, the job does not repeat itself, and no comparison means anything.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "ops/difference.hpp"

namespace waypost::drill {

// Whether any of these entries is a floating-point tensor of the training state.
bool has_weights(const std::vector<Change>& changes);

// Whether the entry could be a weight in any form, such as a plain number.
bool may_be_trained(const Change& change);

class Noise {
 public:
  // The user has named these entries, or what holds them, as ones that may differ.
  explicit Noise(const std::vector<std::string>& ignored)
      : ignored_(ignored), names_(ignored.begin(), ignored.end()) {}

  std::vector<Change> without_ignored(std::vector<Change> changes) const;
  // Takes the differences between the same save of the two unbroken trials.
  void learn(const std::vector<Change>& changes);
  // Returns the differences that are not noise. Times and durations become noise here too, since a
  // coarse clock may not have moved between the unbroken trials.
  std::vector<Change> filter(std::vector<Change> changes);

  // A job may keep its weights in plain numbers or integers. Given the entries that change from the
  // first save to the last, this returns whether training itself seems to be among the noise.
  bool hides_training(const std::vector<Change>& moving) const;

  bool covers(const Change& change) const;
  // A generator's name stands for all its entries, and "log.*" for the entries of `log` that only
  // one side has.
  const std::set<std::string>& names() const { return names_; }

 private:
  bool is_ignored(const Change& change) const;

  std::vector<std::string> ignored_;
  std::set<std::string> names_;
};

}  // namespace waypost::drill
