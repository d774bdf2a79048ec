// Decides what the keep rules keep. Touches no file.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "catalog/entry.hpp"

namespace waypost {

// The metric, unless it is missing or NaN.
std::optional<double> score_of(const Metrics& metrics, const Best& rule);

inline bool is_better(double score, double other, const Best& rule) {
  return rule.mode == Mode::Min ? score < other : score > other;
}

// Best first, without those that have no score. Ties go as the convention says.
std::vector<const Entry*> rank(std::span<const Entry* const> oldest_first, const Best& rule,
                               const Convention& convention = {});

struct Reason {
  const Entry* entry;
  const KeepRule* rule;  // The rule that keeps it.
  std::size_t place;     // From 1, for Last and Best.
};

struct RetentionPlan {
  std::vector<Reason> reasons;
  std::vector<const Entry*> unwanted;  // No rule keeps them, and they are not pinned or newest.
  // The survivors in whose favour those would go, which must therefore be sound.
  std::vector<const Entry*> successors;
  std::optional<std::string> absent_metric;  // Of a Best rule. Nothing is unwanted then.
};

// The verdict points into both arguments. No rules keep all.
RetentionPlan judge(std::span<const Entry* const> oldest_first, std::span<const KeepRule> rules,
                    const Convention& convention = {});

// The survivors in whose favour `verdict.unwanted` would go.
std::vector<const Entry*> find_successors(const RetentionPlan& verdict, const Entry* newest);

// The successors whose files are looked at before a retirement: all, except that the older ones
// of a long Last rule take turns, so that a save costs about the same in a large run.
std::vector<const Entry*> spot_checks(const RetentionPlan& verdict, std::uint64_t turn);

// Whether a Best rule could still come to want it, by a metric that is reported later.
bool lacks_a_score(const Entry& entry, std::span<const KeepRule> rules);

// Whether they keep the same, in any order.
bool are_same_rules(std::span<const KeepRule> a, std::span<const KeepRule> b);

inline const char* mode_text(Mode mode) { return mode == Mode::Min ? "min" : "max"; }

// As in "Best(3, val_loss, min)".
std::string rule_text(const KeepRule& rule);

}  // namespace waypost
