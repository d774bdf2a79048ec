#include "ops/listing.hpp"

#include <unordered_map>

#include "catalog/retention.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

std::string reason_text(const Reason& reason) {
  if (const auto* best = std::get_if<Best>(reason.rule)) {
    return fmt::format("best {} #{}", best->metric, reason.place);
  }
  return std::holds_alternative<Last>(*reason.rule) ? "last" : "every";
}

const char* status_text(Standing standing) {
  switch (standing) {
    case Standing::Current:
      return "ok";
    case Standing::Abandoned:
      return "abandoned";
    case Standing::Damaged:
      return "damaged";
    default:
      return "copy";
  }
}

// Why a checkpoint stays that no rule asks for; empty if it does not.
std::string fallback_reason(const Inventory& inventory, const Entry& entry, const Verdict& verdict,
                            const Entry* latest) {
  const auto& rules = inventory.settings().rules;
  if (entry.standing != Standing::Current) {
    return status_text(entry.standing);
  }
  if (&entry == latest) {
    return "newest";
  }
  if (rules.empty()) {
    return "all are kept";
  }
  if (verdict.absent_metric) {
    return "none has " + *verdict.absent_metric;
  }
  return are_same_rules(entry.record.rules, rules) ? "" : "saved under other rules";
}

}  // namespace

Listing list_run(const Inventory& inventory) {
  Listing listing;
  const auto& rules = inventory.settings().rules;
  for (const KeepRule& rule : rules) {
    listing.rules.push_back(rule_text(rule));
  }
  listing.ranking = inventory.ranking_rule();
  listing.history = inventory.history();
  listing.other_files = inventory.foreign();
  const Entry* latest = inventory.latest();
  if (latest != nullptr) {
    listing.latest = latest->name;
  }
  if (const Entry* best = inventory.best()) {
    listing.best = best->name;
  }

  const Verdict verdict = judge(inventory.current(), rules);
  std::unordered_map<const Entry*, std::vector<std::string>> reasons;
  for (const Reason& reason : verdict.reasons) {
    reasons[reason.entry].push_back(reason_text(reason));
  }
  for (const Entry& entry : inventory.entries()) {
    ListedCheckpoint& row = listing.checkpoints.emplace_back();
    row.name = entry.name;
    if (!entry.record.name.empty()) {
      row.step = entry.record.step;
    }
    if (entry.record.commit > 0) {
      row.time_s = static_cast<double>(entry.record.time_us) / 1e6;
    }
    row.metrics = entry.record.metrics;
    row.size = entry.size;
    row.status = status_text(entry.standing);
    row.problem = entry.problem;
    row.pinned = entry.pinned && entry.is_sound();
    row.kept_for = std::move(reasons[&entry]);
    if (row.pinned) {
      row.kept_for.emplace_back("pinned");
    }
    if (row.kept_for.empty()) {
      if (std::string reason = fallback_reason(inventory, entry, verdict, latest);
          !reason.empty()) {
        row.kept_for.push_back(std::move(reason));
      }
    }
  }
  return listing;
}

}  // namespace waypost
