#include "catalog/retention/plan.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "value/messages.hpp"

namespace waypost {
namespace {

using Entries = std::span<const Entry* const>;

std::int64_t interval_of(const Entry& entry, const Every& rule) {
  if (rule.steps > 0) {
    return entry.record.step / rule.steps;
  }
  // Counted from the epoch, so that the intervals do not move when checkpoints go.
  return static_cast<std::int64_t>(static_cast<double>(entry.record.time_us) /
                                   (rule.time.count() * 1e6));
}

std::vector<const Entry*> first_of(std::vector<const Entry*> entries, std::int64_t count) {
  entries.resize(std::min(entries.size(), static_cast<std::size_t>(count)));
  return entries;
}

std::vector<const Entry*> kept_by(const Last& rule, Entries oldest_first,
                                  const Convention& /*convention*/) {
  return first_of({oldest_first.rbegin(), oldest_first.rend()}, rule.n);
}

std::vector<const Entry*> kept_by(const Best& rule, Entries oldest_first,
                                  const Convention& convention) {
  return first_of(rank(oldest_first, rule, convention), rule.n);
}

std::vector<const Entry*> kept_by(const Every& rule, Entries oldest_first,
                                  const Convention& /*convention*/) {
  std::vector<const Entry*> kept;
  std::unordered_set<std::int64_t> filled;
  for (const Entry* entry : oldest_first) {
    if (filled.insert(interval_of(*entry, rule)).second) {
      kept.push_back(entry);
    }
  }
  return kept;
}

std::optional<std::string> find_absent_metric(Entries entries, std::span<const KeepRule> rules) {
  for (const KeepRule& rule : rules) {
    const auto* best = std::get_if<Best>(&rule);
    if (best != nullptr && std::none_of(entries.begin(), entries.end(), [&](const Entry* entry) {
          return entry->record.metrics.contains(best->metric);
        })) {
      return best->metric;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<const Entry*> find_successors(const RetentionPlan& verdict, const Entry* newest) {
  std::vector<const Entry*> successors = {newest};
  // An Every rule keeps many, but each stands in for its own interval only.
  std::unordered_map<const KeepRule*, std::unordered_set<std::int64_t>> thinned;
  for (const Reason& reason : verdict.reasons) {
    if (const auto* every = std::get_if<Every>(reason.rule)) {
      const auto [intervals, fresh] = thinned.try_emplace(reason.rule);
      for (std::size_t i = 0; fresh && i < verdict.unwanted.size(); ++i) {
        intervals->second.insert(interval_of(*verdict.unwanted[i], *every));
      }
      if (!intervals->second.contains(interval_of(*reason.entry, *every))) {
        continue;
      }
    }
    successors.push_back(reason.entry);
  }
  std::sort(successors.begin(), successors.end());
  successors.erase(std::unique(successors.begin(), successors.end()), successors.end());
  return successors;
}

std::vector<const Entry*> spot_checks(const RetentionPlan& verdict, std::uint64_t turn) {
  constexpr std::size_t kShare = 32;
  if (verdict.successors.size() <= 3 * kShare) {
    return verdict.successors;
  }
  const std::size_t turns = verdict.reasons.size() / kShare;
  std::vector<const Entry*> chosen;
  for (const Reason& reason : verdict.reasons) {
    const bool spared = std::holds_alternative<Last>(*reason.rule) && reason.place > kShare &&
                        reason.entry->record.commit % turns != turn % turns;
    if (!spared && std::ranges::binary_search(verdict.successors, reason.entry)) {
      chosen.push_back(reason.entry);
    }
  }
  return chosen;
}

std::optional<double> score_of(const Metrics& metrics, const Best& rule) {
  const auto found = metrics.find(rule.metric);
  return found == metrics.end() || std::isnan(found->second) ? std::nullopt
                                                             : std::optional(found->second);
}

std::vector<const Entry*> rank(Entries oldest_first, const Best& rule,
                               const Convention& convention) {
  std::vector<std::pair<double, const Entry*>> scored;
  for (const Entry* entry : oldest_first) {
    if (const auto score = score_of(entry->record.metrics, rule)) {
      scored.emplace_back(*score, entry);
    }
  }
  if (convention.later_step_wins) {
    std::reverse(scored.begin(), scored.end());
    std::stable_sort(scored.begin(), scored.end(), [](const auto& a, const auto& b) {
      return a.second->record.step > b.second->record.step;
    });
  }
  std::stable_sort(scored.begin(), scored.end(),
                   [&](const auto& a, const auto& b) { return is_better(a.first, b.first, rule); });
  std::vector<const Entry*> ranked(scored.size());
  std::transform(scored.begin(), scored.end(), ranked.begin(),
                 [](const auto& pair) { return pair.second; });
  return ranked;
}

RetentionPlan judge(Entries oldest_first, std::span<const KeepRule> rules,
                    const Convention& convention) {
  RetentionPlan verdict;
  if (rules.empty() || oldest_first.empty()) {
    return verdict;
  }
  std::unordered_set<const Entry*> kept = {oldest_first.back()};
  for (const KeepRule& rule : rules) {
    std::size_t place = 0;
    for (const Entry* entry : std::visit(
             [&](const auto& each) { return kept_by(each, oldest_first, convention); }, rule)) {
      verdict.reasons.push_back({entry, &rule, ++place});
      kept.insert(entry);
    }
  }
  // Those in doubt stay, and must not displace the others, so the rules also go over those alone.
  std::vector<const Entry*> trusted(oldest_first.begin(), oldest_first.end());
  if (std::erase_if(trusted, [](const Entry* entry) { return entry->in_doubt; }) > 0) {
    for (const Reason& reason : judge(trusted, rules, convention).reasons) {
      if (kept.insert(reason.entry).second) {
        verdict.reasons.push_back(reason);
      }
    }
  }
  verdict.absent_metric = find_absent_metric(oldest_first, rules);
  for (const Entry* entry : oldest_first) {
    if (!verdict.absent_metric && !entry->pinned && !entry->in_doubt && !kept.contains(entry)) {
      verdict.unwanted.push_back(entry);
    }
  }
  if (!verdict.unwanted.empty()) {
    verdict.successors = find_successors(verdict, oldest_first.back());
  }
  return verdict;
}

bool lacks_a_score(const Entry& entry, std::span<const KeepRule> rules) {
  return std::any_of(rules.begin(), rules.end(), [&](const KeepRule& rule) {
    const auto* best = std::get_if<Best>(&rule);
    return best != nullptr && !entry.record.metrics.contains(best->metric);
  });
}

bool are_same_rules(std::span<const KeepRule> a, std::span<const KeepRule> b) {
  return std::is_permutation(a.begin(), a.end(), b.begin(), b.end());
}

std::string rule_text(const KeepRule& rule) {
  if (const auto* last = std::get_if<Last>(&rule)) {
    return compose("Last({})", last->n);
  }
  if (const auto* best = std::get_if<Best>(&rule)) {
    return compose("Best({}, {}, {})", best->n, printable(best->metric), mode_text(best->mode));
  }
  const auto& every = std::get<Every>(rule);
  return every.steps > 0 ? compose("Every({})", every.steps)
                         : compose("Every({} s)", every.time.count());
}

}  // namespace waypost
