// The saves of the unbroken job, and how far a later trial has come through them.
//
// A stop is a place at which the drill may kill the job. Consecutive saves of one step make one
// stop, so that a job with two runs, or with a run for each rank, is not killed between them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "run/drill/channel.hpp"

namespace waypost::drill {

struct Save {
  Path run;  // The scratch run.
  std::int64_t step = 0;
  std::size_t number = 0;   // From 0.
  std::size_t stop = 0;     // From 0.
  Path copy{};              // A checkpoint that equals the unbroken job's, but for noise.
  bool is_matched = false;  // Whether the present trial has made this save.
};

// A pointer to a Save is valid until the next `add`.
class Reference {
 public:
  // Whether `add` would begin a new stop with this save.
  bool begins_stop(const Event& saved) const;
  Save& add(const Event& saved);

  const std::vector<Save>& saves() const { return saves_; }
  std::size_t stops() const { return saves_.empty() ? 0 : saves_.back().stop + 1; }
  std::size_t saves_at(std::size_t stop) const;
  // The step of each stop.
  std::vector<std::int64_t> steps() const;
  // The saves of one run, in order.
  std::vector<const Save*> saves_of(const Path& run) const;

  void begin_trial();
  // These two return null if there is no such save of that run.
  Save* next_of(const Path& run);
  const Save* last_matched_of(const Path& run) const;
  // The step that each run has reached, if it has saved.
  std::map<Path, std::int64_t> last_matched_steps() const;
  // Returns the first save that the trial has yet to make, in any run, or null.
  const Save* next() const;
  bool is_complete(std::size_t stop) const;

 private:
  std::vector<Save> saves_;
};

}  // namespace waypost::drill
