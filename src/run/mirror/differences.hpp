// Where two histories differ. Each call looks only at the events since the last, so that comparing
// a folder with its mirror takes no longer after many saves.
#pragma once

#include <set>

#include "catalog/state/history.hpp"

namespace waypost {

// Whether the records are of one and the same save.
inline bool is_same_save(const Record& a, const Record& b) {
  return a.commit == b.commit && a.time_us == b.time_us && a.run_id == b.run_id;
}

// As ==, but a NaN equals a NaN.
bool are_same_metrics(const Metrics& a, const Metrics& b);

class Differences {
 public:
  // The commit numbers whose saves or late metrics are not the same in both. Each call must be
  // given the same two histories.
  const std::set<std::uint64_t>& between(const History& ours, const History& theirs);

 private:
  struct Seen {
    std::uint64_t restarts = 0;
    std::size_t changes = 0;
  };

  Seen ours_;
  Seen theirs_;
  std::set<std::uint64_t> commits_;
};

}  // namespace waypost
