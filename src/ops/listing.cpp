#include "ops/listing.hpp"

#include <algorithm>
#include <unordered_map>

#include "catalog/retention/plan.hpp"
#include "catalog/retention/ranking.hpp"
#include "catalog/retention/spelling.hpp"
#include "catalog/state/occupants.hpp"
#include "foreign/conventions.hpp"
#include "foreign/ownership.hpp"
#include "foreign/unsealed.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

std::string reason_text(const Reason& reason) {
  if (const auto* best = std::get_if<Best>(reason.rule)) {
    return compose("best {} #{}", best->metric, reason.place);
  }
  return std::holds_alternative<Last>(*reason.rule) ? "last" : "every";
}

const char* status_text(EntryStatus status) {
  switch (status) {
    case EntryStatus::Current:
      return "ok";
    case EntryStatus::Abandoned:
      return "abandoned";
    case EntryStatus::Damaged:
      return "damaged";
    default:
      return "copy";
  }
}

// Why a checkpoint stays that no rule asks for; empty if it does not.
std::string fallback_reason(const Inventory& inventory, const Entry& entry,
                            const RetentionPlan& plan, const Entry* latest) {
  const auto& rules = inventory.settings().rules;
  if (entry.status != EntryStatus::Current) {
    return status_text(entry.status);
  }
  if (&entry == latest) {
    return "newest";
  }
  if (&entry == newest_resumable(plan.considered)) {
    return "last good";
  }
  if (entry.in_doubt) {
    return "in doubt";
  }
  if (rules.empty()) {
    return "all are kept";
  }
  if (plan.absent_metric) {
    return "none has " + *plan.absent_metric;
  }
  return are_same_rules(entry.record.rules, rules) ? "" : "saved under other rules";
}

std::vector<std::string> files_of(const Entry& entry) {
  if (entry.shape == Shape::File) {
    return {entry.name};
  }
  std::vector<std::string> files;
  files.reserve(entry.record.members.size());
  for (const Member& member : entry.record.members) {
    files.push_back(entry.shape == Shape::Directory ? entry.name + "/" + member.name : member.name);
  }
  return files;
}

std::optional<double> duration_of(const Inventory& inventory, std::uint64_t commit) {
  const auto saved = inventory.journal().saves().find(commit);
  return saved == inventory.journal().saves().end() ? std::nullopt : saved->second.duration_s;
}

std::optional<Divergence> find_divergence(const Inventory& inventory) {
  const auto current = inventory.current();
  if (current.empty() || !current.back()->record.has_diverged()) {
    return std::nullopt;
  }
  const Record* first = &current.back()->record;
  const auto& saves = inventory.journal().saves();
  for (auto parent = saves.find(first->lineage.parent);
       parent != saves.end() && parent->first < first->commit &&
       parent->second.record.has_diverged();
       parent = saves.find(first->lineage.parent)) {
    first = &parent->second.record;
  }
  const Entry* good = newest_resumable(current);
  return Divergence{first->step, first->nan_tensor,
                    good == nullptr ? std::nullopt : std::optional(good->record.step)};
}

// Reads records only, and so finds truncation but not changed bytes.
Listing list_run(const Inventory& inventory) {
  Listing listing;
  const auto& rules = inventory.settings().rules;
  const Convention& convention = inventory.settings().convention;
  for (const KeepRule& rule : rules) {
    listing.rules.push_back(rule_text(rule));
  }
  if (const auto ranking = inventory.ranking_rule()) {
    listing.metric = ranking->metric;
    listing.mode = ranking->mode;
    listing.best_rules.push_back(*ranking);
  }
  for (const KeepRule& rule : rules) {
    if (const auto* best = std::get_if<Best>(&rule)) {
      listing.best_rules.push_back(*best);
    }
  }
  listing.has_lasting_writer = convention.layout.empty();
  for (Checkpoint& save : inventory.history()) {
    listing.history.push_back(
        {{save.step, std::move(save.metrics)}, save.diverged, duration_of(inventory, save.commit)});
  }
  listing.divergence = find_divergence(inventory);
  for (const BookkeepingDamage& damage : inventory.bookkeeping_damage()) {
    listing.notes.push_back(damage.text());
  }
  listing.other_files = inventory.foreign();
  const Entry* latest = inventory.latest();
  if (latest != nullptr) {
    listing.latest = latest->name;
  }
  if (const Entry* best = inventory.best()) {
    listing.best = best->name;
  }
  std::ranges::transform(inventory.ranked(), std::back_inserter(listing.ranked), &Entry::name);

  const RetentionPlan plan = plan_retention(inventory);
  std::unordered_map<const Entry*, std::vector<std::string>> reasons;
  for (const Reason& reason : plan.reasons) {
    reasons[reason.entry].push_back(reason_text(reason));
  }
  for (const Entry& entry : inventory.entries()) {
    ListedCheckpoint& row = listing.checkpoints.emplace_back();
    row.name = entry.name;
    row.files = files_of(entry);
    if (!entry.record.name.empty() && (convention.layout.empty() || entry.record.step != kNoStep)) {
      row.step = entry.record.step;
    }
    if (entry.record.commit > 0) {
      row.time_s = static_cast<double>(entry.record.time_us) / 1e6;
    }
    row.metrics = entry.record.metrics;
    row.size = entry.size;
    row.status = status_text(entry.status);
    row.problem = entry.integrity.reason();
    row.pinned = entry.pinned && entry.is_usable();
    row.diverged = entry.record.has_diverged();
    row.slim = entry.record.is_slim();
    row.duration_s = entry.is_own() ? duration_of(inventory, entry.record.commit) : std::nullopt;
    row.kept_for = std::move(reasons[&entry]);
    if (row.pinned) {
      row.kept_for.emplace_back("pinned");
    }
    if (row.kept_for.empty()) {
      if (std::string reason = fallback_reason(inventory, entry, plan, latest); !reason.empty()) {
        row.kept_for.push_back(std::move(reason));
      }
    }
  }
  return listing;
}

Listing list_survey(layouts::Survey survey) {
  Listing listing;
  if (survey.metric && !survey.metric->empty() && survey.mode) {
    listing.best_rules.emplace_back(1, *survey.metric, *survey.mode);
  }
  listing.ranked = std::move(survey.ranked);
  listing.layout = std::move(survey.layout);
  listing.metric = std::move(survey.metric);
  listing.mode = survey.mode;
  listing.best = std::move(survey.best);
  listing.latest = std::move(survey.latest);
  for (layouts::Logged& line : survey.history) {
    listing.history.push_back({std::move(line)});
  }
  listing.other_files = std::move(survey.other_files);
  listing.notes = std::move(survey.notes);
  if (!survey.ranking_note.empty()) {
    listing.notes.push_back(std::move(survey.ranking_note));
  }
  for (layouts::Found& found : survey.checkpoints) {
    ListedCheckpoint& row = listing.checkpoints.emplace_back();
    row.status = found.is_sound()   ? "ok"
                 : found.foreign    ? "foreign"
                 : found.unreadable ? "unreadable"
                                    : "damaged";
    if (!found.files.empty()) {
      row.time_s = static_cast<double>(found.modified_ns) / 1e9;
    }
    row.name = std::move(found.id);
    row.files = std::move(found.files);
    row.step = found.step;
    row.metrics = std::move(found.metrics);
    row.size = found.size;
    row.problem = std::move(found.problem);
  }
  return listing;
}

// A Trainer's folder may hold checkpoints from before sealing began, or one that was cut off.
void add_unsealed(const Inventory& inventory, Listing& listing) {
  layouts::Survey survey;
  survey.checkpoints = find_unsealed(inventory);
  if (survey.checkpoints.empty()) {
    return;
  }
  if (auto newest = newest_trainer_name(inventory, survey.checkpoints)) {
    listing.latest = std::move(newest);
  }
  Listing unsealed = list_survey(std::move(survey));
  for (ListedCheckpoint& row : unsealed.checkpoints) {
    row.kept_for = {"no seal"};
    std::erase(listing.other_files, row.name);
    listing.checkpoints.push_back(std::move(row));
  }
  std::stable_sort(listing.checkpoints.begin(), listing.checkpoints.end(),
                   [](const auto& a, const auto& b) { return a.step < b.step; });
}

void add_holds(const Inventory& inventory, Listing& listing) {
  std::vector<std::uint64_t> commits;
  for (const Entry& entry : inventory.entries()) {
    if (entry.is_own()) {
      commits.push_back(entry.record.commit);
    }
  }
  const std::set<std::uint64_t> held = observe_holds(inventory.folder(), commits);
  for (const Entry& entry : inventory.entries()) {
    if (entry.is_own() && held.contains(entry.record.commit)) {
      const auto row = std::ranges::find(listing.checkpoints, entry.name, &ListedCheckpoint::name);
      row->held = true;
      row->kept_for.emplace_back("held");
    }
  }
}

Listing list_checkpoints(Inventory& inventory, const std::optional<Best>& ranking) {
  inventory.rescan();
  if (!holds_a_run(inventory)) {
    return list_survey(layouts::survey_folder(inventory.folder(), ranking));
  }
  Listing listing = list_run(inventory);
  add_unsealed(inventory, listing);
  if (ranking) {
    const std::vector<const Entry*> ranked =
        rank_past_divergence(inventory.current(), *ranking, inventory.settings().convention);
    listing.metric = ranking->metric;
    listing.mode = ranking->mode;
    listing.best = ranked.empty() ? std::nullopt : std::optional(ranked.front()->name);
  }
  return listing;
}

}  // namespace

Listing list_folder(const Folder& folder, const std::optional<Best>& ranking) {
  Inventory inventory(folder, is_governed_by);
  Listing listing = list_checkpoints(inventory, ranking);
  add_holds(inventory, listing);
  if (const auto description = describe_orbax_checkpoint(folder.fs, folder.path)) {
    listing.notes.push_back("this is " + *description);
  } else {
    listing.foreign = find_foreign(folder.fs, folder.path, listing.other_files);
  }
  return listing;
}

Listing list_briefly(const Folder& folder, const std::optional<Best>& ranking) {
  Inventory inventory(folder, is_governed_by);
  inventory.journal().skim();
  Listing listing = list_checkpoints(inventory, ranking);
  listing.history = {};
  return listing;
}

}  // namespace waypost
