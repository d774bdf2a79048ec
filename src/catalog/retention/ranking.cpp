#include "catalog/retention/ranking.hpp"

#include <algorithm>
#include <cmath>

namespace waypost {

double score_of(const Metrics& metrics, const Best& rule) {
  const auto found = metrics.find(rule.metric);
  return found == metrics.end() ? std::nan("") : found->second;
}

std::vector<std::size_t> rank(std::span<const Scored> oldest_first, Mode mode,
                              bool later_step_wins) {
  std::vector<std::size_t> order;
  for (std::size_t at = 0; at < oldest_first.size(); ++at) {
    if (!std::isnan(oldest_first[at].score)) {
      order.push_back(at);
    }
  }
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    const Scored& first = oldest_first[a];
    const Scored& second = oldest_first[b];
    if (first.score != second.score) {
      return is_better(first.score, second.score, mode);
    }
    return later_step_wins ? std::pair(first.step, a) > std::pair(second.step, b) : a < b;
  });
  return order;
}

std::vector<const Entry*> rank(Entries oldest_first, const Best& rule,
                               const Convention& convention) {
  std::vector<Scored> scored;
  scored.reserve(oldest_first.size());
  for (const Entry* entry : oldest_first) {
    scored.push_back({score_of(entry->record.metrics, rule), entry->record.step});
  }
  std::vector<const Entry*> ranked;
  for (const std::size_t at : rank(scored, rule.mode, convention.later_step_wins)) {
    ranked.push_back(oldest_first[at]);
  }
  return ranked;
}

std::vector<const Entry*> rank_past_divergence(Entries oldest_first, const Best& rule,
                                               const Convention& convention) {
  auto ranked = rank(oldest_first, rule, convention);
  const auto has_diverged = [](const Entry* entry) { return entry->record.has_diverged(); };
  if (!std::ranges::all_of(ranked, has_diverged)) {
    std::erase_if(ranked, has_diverged);
  }
  return ranked;
}

}  // namespace waypost
