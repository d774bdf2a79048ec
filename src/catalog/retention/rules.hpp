// What each keep rule asks for. Touches no file.
#pragma once

#include <string>

#include "catalog/entry.hpp"

namespace waypost {

// A rule's claim on a checkpoint.
struct Reason {
  const Entry* entry;
  const KeepRule* rule;
  std::size_t place;  // From 1, for Last and Best.
};

// Points into the entries and the rules.
std::vector<Reason> reasons_to_keep(Entries oldest_first, std::span<const KeepRule> rules,
                                    const Convention& convention);

// The entries that the rule needs, sorted. Empty if it needs all.
const std::vector<std::string>& only_of(const KeepRule& rule);
// Whether any of them needs only some entries.
bool makes_slim(std::span<const KeepRule> rules);

// The number of the rule's interval in which a checkpoint lies.
std::int64_t interval_of(const Entry& entry, const Every& rule);

// The metric of a Best rule that none of these has, if there is one.
std::optional<std::string> find_absent_metric(Entries entries, std::span<const KeepRule> rules);

// Whether they keep the same, in any order.
bool are_same_rules(std::span<const KeepRule> a, std::span<const KeepRule> b);

}  // namespace waypost
