#include "catalog/retention/plan.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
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

// Neither those in doubt nor the diverged may displace the others, so the rules are also applied
// without each kind, and without both.
std::vector<Reason> all_reasons(Entries oldest_first, const Inventory& inventory) {
  const Convention& convention = inventory.settings().convention;
  std::vector<Reason> reasons = reasons_to_keep(oldest_first, inventory.rules(), convention);
  std::set<std::pair<const Entry*, const KeepRule*>> given;
  for (const auto& [doubt, divergence] : {std::pair(true, false), {false, true}, {true, true}}) {
    std::vector<const Entry*> rest;
    for (const Entry* entry : oldest_first) {
      if (!(doubt && entry->in_doubt) && !(divergence && entry->record.has_diverged())) {
        rest.push_back(entry);
      }
    }
    if (rest.size() == oldest_first.size()) {
      continue;
    }
    for (const Reason& reason : reasons) {
      given.emplace(reason.entry, reason.rule);
    }
    for (const Reason& reason : reasons_to_keep(rest, inventory.rules(), convention)) {
      if (!given.contains({reason.entry, reason.rule})) {
        reasons.push_back(reason);
      }
    }
  }
  return reasons;
}

// Those that stay, whole, whatever the rules say.
std::vector<const Entry*> mainstays_of(const RetentionPlan& plan) {
  const Entry* resumable = newest_resumable(plan.considered);
  return {plan.considered.back(), resumable == nullptr ? plan.considered.back() : resumable};
}

bool is_up_to_the_rules(const Inventory& inventory, const Entry& entry, Reach reach) {
  return !inventory.rules().empty() && !entry.pinned && !entry.in_doubt &&
         (reach != Reach::SameRules || are_same_rules(entry.record.rules, inventory.rules()));
}

// What the rules need of a checkpoint. A Best rule counts until its metric has been reported.
std::optional<std::vector<std::string>> entries_needed(const Inventory& inventory,
                                                       const Entry& entry,
                                                       std::vector<const KeepRule*> keeping) {
  for (const KeepRule& rule : inventory.rules()) {
    if (find_absent_metric(std::array{&entry}, {&rule, 1})) {
      keeping.push_back(&rule);
    }
  }
  std::set<std::string> needed;
  for (const KeepRule* rule : keeping) {
    if (only_of(*rule).empty()) {
      return std::nullopt;
    }
    needed.insert(only_of(*rule).begin(), only_of(*rule).end());
  }
  return std::vector(needed.begin(), needed.end());
}

std::vector<Slimming> find_slimmings(const Inventory& inventory, const RetentionPlan& plan,
                                     const RetentionOptions& options) {
  std::vector<Slimming> slimmings;
  if (!makes_slim(inventory.rules())) {
    return slimmings;
  }
  std::map<const Entry*, std::vector<const KeepRule*>> keepers;
  for (const Reason& reason : plan.reasons) {
    keepers[reason.entry].push_back(reason.rule);
  }
  for (const Entry* entry : mainstays_of(plan)) {
    keepers.erase(entry);
  }
  for (auto& [entry, rules] : keepers) {
    auto needed = entries_needed(inventory, *entry, std::move(rules));
    const auto& has = entry->record.slim;
    if (needed && (has.empty() || (has != *needed && std::ranges::includes(has, *needed))) &&
        is_up_to_the_rules(inventory, *entry, options.reach) &&
        !(options.spares && options.spares(*entry))) {
      slimmings.push_back({*entry, std::move(*needed)});
    }
  }
  return slimmings;
}

std::vector<const Entry*> find_unwanted(const Inventory& inventory, const RetentionPlan& plan,
                                        Reach reach) {
  const Entry* newest = plan.considered.back();
  const auto mainstays = mainstays_of(plan);
  std::unordered_set<const Entry*> kept(mainstays.begin(), mainstays.end());
  for (const Reason& reason : plan.reasons) {
    kept.insert(reason.entry);
  }
  std::vector<const Entry*> unwanted;
  for (const Entry* entry : plan.considered) {
    if (!kept.contains(entry) && is_up_to_the_rules(inventory, *entry, reach)) {
      unwanted.push_back(entry);
    }
  }
  // A survivor's own lineage decides, so that none goes for a rewind whose saves are all damaged.
  const Lineage current = inventory.lineage();
  const Lineage& lineage =
      current.parent == newest->record.commit ? current : newest->record.lineage;
  const bool reaches_all =
      reach == Reach::Abandoned && newest_resumable(plan.considered) != nullptr;
  // A job that is restarted again and again must not leave diverged checkpoints behind each time.
  const auto is_superseded = [&](const Entry& entry) {
    return newest->record.has_diverged() && entry.record.has_diverged() &&
           entry.record.commit < newest->record.commit &&
           is_up_to_the_rules(inventory, entry, reach);
  };
  if (reaches_all || newest->record.has_diverged()) {
    for (const Entry& entry : inventory.entries()) {
      if (entry.status == EntryStatus::Abandoned && inventory.governs(entry) &&
          lineage.abandons(entry.record.commit) && (reaches_all || is_superseded(entry))) {
        unwanted.push_back(&entry);
      }
    }
    std::sort(unwanted.begin(), unwanted.end());
  }
  std::erase_if(unwanted, [](const Entry* entry) { return entry->pinned || entry->in_doubt; });
  return unwanted;
}

std::vector<const Entry*> find_successors(const RetentionPlan& plan) {
  std::vector<const Entry*> successors = mainstays_of(plan);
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
  plan.reasons = all_reasons(plan.considered, inventory);
  plan.absent_metric = find_absent_metric(plan.considered, inventory.rules());
  if (plan.absent_metric) {
    return plan;
  }
  for (const Entry* entry : find_unwanted(inventory, plan, options.reach)) {
    (options.spares && options.spares(*entry) ? plan.spared : plan.unwanted).push_back(entry);
  }
  plan.to_slim = find_slimmings(inventory, plan, options);
  if (!plan.unwanted.empty() || !plan.to_slim.empty()) {
    plan.successors = find_successors(plan);
  }
  return plan;
}

bool would_keep(const Inventory& inventory, const RetentionOptions& options, Record record) {
  const Entry next{{}, Shape::File, std::move(record), {}};
  auto entries = considered_by(inventory, options);
  entries.push_back(&next);
  const auto reasons = all_reasons(entries, inventory);
  return inventory.rules().empty() ||
         std::ranges::find(reasons, &next, &Reason::entry) != reasons.end();
}

}  // namespace waypost
