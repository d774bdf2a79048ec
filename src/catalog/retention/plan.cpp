#include "catalog/retention/plan.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace waypost {
namespace {

using Reach = RetentionOptions::Reach;

std::vector<const Entry*> considered_by(const Inventory& inventory,
                                        const RetentionOptions& options) {
  auto entries = inventory.governed();
  if (options.considers) {
    std::erase_if(entries, [&](const Entry* entry) { return !options.considers(*entry); });
  }
  return entries;
}

// Those in doubt must not displace the others, so the rules are also applied without them.
std::vector<Reason> reasons_despite_doubt(Entries oldest_first, const Settings& settings) {
  std::vector<Reason> reasons = reasons_to_keep(oldest_first, settings);
  std::vector<const Entry*> trusted(oldest_first.begin(), oldest_first.end());
  if (std::erase_if(trusted, [](const Entry* entry) { return entry->in_doubt; }) > 0) {
    for (const Reason& reason : reasons_to_keep(trusted, settings)) {
      if (std::ranges::find(reasons, reason.entry, &Reason::entry) == reasons.end()) {
        reasons.push_back(reason);
      }
    }
  }
  return reasons;
}

std::vector<const Entry*> find_unwanted(const Inventory& inventory, const RetentionPlan& plan,
                                        Reach reach) {
  const auto& rules = inventory.settings().rules;
  const Entry* newest = plan.considered.back();
  std::unordered_set<const Entry*> kept = {newest};
  for (const Reason& reason : plan.reasons) {
    kept.insert(reason.entry);
  }
  std::vector<const Entry*> unwanted;
  for (const Entry* entry : plan.considered) {
    if (!rules.empty() && !kept.contains(entry) &&
        (reach != Reach::SameRules || are_same_rules(entry->record.rules, rules))) {
      unwanted.push_back(entry);
    }
  }
  if (reach == Reach::Abandoned) {
    // A survivor's own lineage decides, so that none goes for a rewind whose saves are all damaged.
    for (const Entry& entry : inventory.entries()) {
      if (entry.status == EntryStatus::Abandoned && inventory.governs(entry) &&
          newest->record.lineage.abandons(entry.record.commit)) {
        unwanted.push_back(&entry);
      }
    }
    std::sort(unwanted.begin(), unwanted.end());
  }
  std::erase_if(unwanted, [](const Entry* entry) { return entry->pinned || entry->in_doubt; });
  return unwanted;
}

std::vector<const Entry*> find_successors(const RetentionPlan& plan) {
  std::vector<const Entry*> successors = {plan.considered.back()};
  // An Every rule keeps many, but each stands in for its own interval only.
  std::unordered_map<const KeepRule*, std::unordered_set<std::int64_t>> thinned;
  for (const Reason& reason : plan.reasons) {
    if (const auto* every = std::get_if<Every>(reason.rule)) {
      const auto [intervals, fresh] = thinned.try_emplace(reason.rule);
      for (std::size_t i = 0; fresh && i < plan.unwanted.size(); ++i) {
        intervals->second.insert(interval_of(*plan.unwanted[i], *every));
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

}  // namespace

const Entry* RetentionPlan::unverified() const {
  const auto found = std::ranges::find_if(
      successors, [](const Entry* entry) { return !entry->integrity.is_sound(); });
  return found == successors.end() ? nullptr : *found;
}

RetentionPlan plan_retention(const Inventory& inventory, const RetentionOptions& options) {
  RetentionPlan plan{considered_by(inventory, options)};
  if (plan.considered.empty()) {
    return plan;
  }
  plan.reasons = reasons_despite_doubt(plan.considered, inventory.settings());
  plan.absent_metric = find_absent_metric(plan.considered, inventory.settings().rules);
  if (plan.absent_metric) {
    return plan;
  }
  for (const Entry* entry : find_unwanted(inventory, plan, options.reach)) {
    (options.spares && options.spares(*entry) ? plan.spared : plan.unwanted).push_back(entry);
  }
  if (!plan.unwanted.empty()) {
    plan.successors = find_successors(plan);
  }
  return plan;
}

bool would_keep(const Inventory& inventory, const RetentionOptions& options, Record record) {
  const Entry next{{}, Shape::File, std::move(record), {}};
  auto entries = considered_by(inventory, options);
  entries.push_back(&next);
  const auto reasons = reasons_despite_doubt(entries, inventory.settings());
  return inventory.settings().rules.empty() ||
         std::ranges::find(reasons, &next, &Reason::entry) != reasons.end();
}

}  // namespace waypost
