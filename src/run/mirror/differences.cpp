#include "run/mirror/differences.hpp"

#include <algorithm>
#include <cmath>

namespace waypost {
namespace {

bool agree_on(const History& ours, const History& theirs, std::uint64_t commit) {
  const auto own = ours.saves().find(commit);
  const auto other = theirs.saves().find(commit);
  if (own == ours.saves().end() || other == theirs.saves().end()) {
    return own == ours.saves().end() && other == theirs.saves().end();
  }
  const Record& record = own->second.record;
  Metrics own_late;
  Metrics other_late;
  ours.add_late_metrics(record, own_late);
  theirs.add_late_metrics(record, other_late);
  return is_same_save(record, other->second.record) && are_same_metrics(own_late, other_late);
}

}  // namespace

bool are_same_metrics(const Metrics& a, const Metrics& b) {
  return std::ranges::equal(a, b, [](const auto& one, const auto& other) {
    return one == other ||
           (one.first == other.first && std::isnan(one.second) && std::isnan(other.second));
  });
}

const std::set<std::uint64_t>& Differences::between(const History& ours, const History& theirs) {
  const bool anew = ours.restarts() != ours_.restarts || theirs.restarts() != theirs_.restarts;
  std::erase_if(commits_, [&](std::uint64_t commit) { return agree_on(ours, theirs, commit); });
  const auto catch_up = [&](const History& history, Seen& seen) {
    for (const std::uint64_t commit : history.changed_commits().subspan(anew ? 0 : seen.changes)) {
      if (!agree_on(ours, theirs, commit)) {
        commits_.insert(commit);
      }
    }
    seen = {history.restarts(), history.changed_commits().size()};
  };
  catch_up(ours, ours_);
  catch_up(theirs, theirs_);
  return commits_;
}

}  // namespace waypost
