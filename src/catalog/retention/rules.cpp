#include "catalog/retention/rules.hpp"

#include <algorithm>
#include <unordered_set>

#include "catalog/retention/ranking.hpp"
#include "value/messages.hpp"
namespace waypost {
namespace {

std::int64_t checked_count(const char* rule, std::int64_t count) {
  if (count < 1) {
    fail<UsageError>("{} needs a count of at least 1, not {}; to keep all, leave keep out", rule,
                     count);
  }
  return count;
}

std::vector<std::string> checked_only(const std::vector<std::string>& names) {
  const std::set<std::string> sorted(names.begin(), names.end());
  if (sorted.contains("")) {
    throw UsageError("`only` has an empty name; give it tracked names, such as 'model'");
  }
  return {sorted.begin(), sorted.end()};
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

}  // namespace

Last::Last(std::int64_t count, const std::vector<std::string>& entries)
    : n(checked_count("Last", count)), only(checked_only(entries)) {}

Best::Best(std::int64_t count, std::string metric_name, Mode direction,
           const std::vector<std::string>& entries)
    : n(checked_count("Best", count)),
      metric(std::move(metric_name)),
      mode(direction),
      only(checked_only(entries)) {
  if (metric.empty()) {
    throw UsageError("Best needs the name of a metric, such as 'val_loss'");
  }
}

Every::Every(std::int64_t step_count, const std::vector<std::string>& entries)
    : steps(step_count), only(checked_only(entries)) {
  if (steps < 1) {
    fail<UsageError>("an interval must be at least 1 step, not {}", steps);
  }
}

Every::Every(Seconds duration, const std::vector<std::string>& entries)
    : time(duration), only(checked_only(entries)) {
  if (!(time.count() >= 1e-6 && time.count() < 1e12)) {
    fail<UsageError>("an interval of time must be positive, not {} s", time.count());
  }
}

std::vector<Reason> reasons_to_keep(Entries oldest_first, std::span<const KeepRule> rules,
                                    const Convention& convention) {
  std::vector<Reason> reasons;
  const auto kept = [&](const auto& rule) { return kept_by(rule, oldest_first, convention); };
  for (const KeepRule& rule : rules) {
    std::size_t place = 0;
    for (const Entry* entry : std::visit(kept, rule)) {
      reasons.push_back({entry, &rule, ++place});
    }
  }
  return reasons;
}

const std::vector<std::string>& only_of(const KeepRule& rule) {
  return std::visit([](const auto& each) -> const std::vector<std::string>& { return each.only; },
                    rule);
}

bool makes_slim(std::span<const KeepRule> rules) {
  return std::ranges::any_of(rules, [](const KeepRule& rule) { return !only_of(rule).empty(); });
}

std::int64_t interval_of(const Entry& entry, const Every& rule) {
  if (rule.steps > 0) {
    return entry.record.step / rule.steps;
  }
  // Intervals are counted from the epoch, so that they do not move when checkpoints go.
  return static_cast<std::int64_t>(static_cast<double>(entry.record.time_us) /
                                   (rule.time.count() * 1e6));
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

bool are_same_rules(std::span<const KeepRule> a, std::span<const KeepRule> b) {
  return std::is_permutation(a.begin(), a.end(), b.begin(), b.end());
}

}  // namespace waypost
