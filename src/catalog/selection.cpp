#include "catalog/selection.hpp"

#include <algorithm>

#include "catalog/divergence.hpp"
#include "catalog/retention/ranking.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Oldest first.
std::vector<const Entry*> own_entries(const Inventory& inventory) {
  std::vector<const Entry*> entries;
  for (const Entry& entry : inventory.entries()) {
    // A file whose record and name both say nothing could be a copy of anything.
    if (entry.status != EntryStatus::Copy && entry.record.name == entry.name) {
      entries.push_back(&entry);
    }
  }
  return entries;
}

std::vector<const Entry*> newest_first(const Inventory& inventory) {
  auto entries = own_entries(inventory);
  std::reverse(entries.begin(), entries.end());
  const Entry* head = inventory.head();
  const Lineage lineage = inventory.lineage();
  const auto tier = [&](const Entry* entry) {
    if (entry->record.commit == 0) {  // Its place is unknown, but its name may give a step.
      return head == nullptr || entry->record.step >= head->record.step ? 0 : 3;
    }
    return lineage.abandons(entry->record.commit) ? 2 : 1;
  };
  std::stable_sort(entries.begin(), entries.end(),
                   [&](const Entry* a, const Entry* b) { return tier(a) < tier(b); });
  return entries;
}

std::vector<const Entry*> best_first(const Inventory& inventory) {
  auto entries = own_entries(inventory);
  if (std::none_of(entries.begin(), entries.end(), std::mem_fn(&Entry::is_usable))) {
    return entries;
  }
  const auto rule = inventory.ranking_rule();
  if (!rule) {
    fail<UsageError>(
        "the run {} has no best checkpoint, because it has no Best rule; name a step, or add "
        "one to keep in the program that saves there",
        quote_path(inventory.folder().path));
  }
  const Lineage lineage = inventory.lineage();
  std::erase_if(entries,
                [&](const Entry* entry) { return lineage.abandons(entry->record.commit); });
  auto ranked = rank(entries, *rule, inventory.settings().convention);
  if (ranked.empty()) {
    fail<UsageError>("the run {} has no best checkpoint, because none has a value for {}",
                     quote_path(inventory.folder().path), quote(rule->metric));
  }
  return ranked;
}

// The checkpoint of a `rewind` was asked for by name, and keeps its place.
std::vector<const Entry*> with_diverged_last(std::vector<const Entry*> entries,
                                             const Event* rewind = nullptr) {
  std::stable_partition(entries.begin(), entries.end(), [&](const Entry* entry) {
    return !entry->record.has_diverged() ||
           (rewind != nullptr && entry->record.commit == rewind->record.lineage.parent);
  });
  return entries;
}

std::vector<const Entry*> at_step(const Inventory& inventory, std::int64_t step) {
  auto entries = newest_first(inventory);
  std::string steps;
  for (std::size_t i = 0; i < std::min<std::size_t>(entries.size(), 10); ++i) {
    steps += compose("{}{}", i == 0 ? "; its newest steps are " : ", ", entries[i]->record.step);
  }
  std::erase_if(entries, [&](const Entry* entry) { return entry->record.step != step; });
  if (entries.empty()) {
    fail<UsageError>("the run {} has no checkpoint of step {}{}",
                     quote_path(inventory.folder().path), step, steps);
  }
  return entries;
}

}  // namespace

bool is_latest(const Selector& selector) {
  const auto* which = std::get_if<Which>(&selector);
  return which != nullptr && *which == Which::Latest;
}

std::optional<Path> named_path(const Selector& selector) {
  if (const auto* checkpoint = std::get_if<Checkpoint>(&selector)) {
    return absolute_path(checkpoint->path);
  }
  const auto* path = std::get_if<Path>(&selector);
  return path == nullptr ? std::nullopt : std::optional(absolute_path(*path));
}

const Entry* entry_for(const Inventory& inventory, const Path& path) {
  return entry_for(inventory, path, record_at(inventory.folder().fs, path));
}

const Entry* entry_for(const Inventory& inventory, const Path& path,
                       const std::optional<Record>& record) {
  for (const Entry* entry : own_entries(inventory)) {
    if (record ? record->run_id == entry->record.run_id && record->commit == entry->record.commit
               : path == inventory.folder().path / entry->name) {
      return entry;
    }
  }
  return nullptr;
}

std::vector<const Entry*> candidates(const Inventory& inventory, const Selector& selector) {
  if (const auto path = named_path(selector)) {
    const Entry* entry = entry_for(inventory, *path);
    if (entry == nullptr) {
      fail<UsageError>(
          "{} is not a checkpoint of a run in {}: it was retired, or was saved by other means",
          quote_path(*path), quote_path(inventory.folder().path));
    }
    return {entry};
  }
  if (const auto* step = std::get_if<std::int64_t>(&selector)) {
    return at_step(inventory, *step);
  }
  return is_latest(selector) ? newest_first(inventory) : with_diverged_last(best_first(inventory));
}

std::vector<const Entry*> candidates_to_resume(const Inventory& inventory,
                                               const Selector& selector) {
  auto entries = candidates(inventory, selector);
  if (!is_latest(selector) || entries.empty()) {
    return entries;
  }
  std::erase_if(entries, [](const Entry* entry) { return entry->record.is_slim(); });
  if (entries.empty()) {
    fail<DamagedError>("cannot resume {}, because its whole checkpoints are gone. {}",
                       quote_path(inventory.folder().path), remedy_for_lost_run(inventory));
  }
  return with_diverged_last(std::move(entries), inventory.rewind());
}

std::string remedy_for_lost_run(const Inventory& inventory) {
  std::string remedy = "Restore a copy of one, or move them away to start over";
  for (const Entry* entry : with_diverged_last(newest_first(inventory))) {
    if (entry->is_usable() && entry->record.is_slim()) {
      return compose("{}. To go on from what is left of step {}, resume that step with only=[{}]",
                     remedy, entry->record.step, quote_some(entry->record.slim));
    }
  }
  return remedy;
}

std::string diverged_before(const Inventory& inventory, Which which, const Entry& chosen) {
  std::string lines;
  if (std::ranges::none_of(inventory.entries(),
                           [](const Entry& entry) { return entry.record.has_diverged(); })) {
    return lines;
  }
  for (const Entry* entry :
       which == Which::Best ? best_first(inventory) : newest_first(inventory)) {
    if (entry == &chosen) {
      break;
    }
    if (entry->is_usable() && entry->record.has_diverged()) {
      lines += compose("\n  {}: {}", printable(entry->name), divergence_text(entry->record));
    }
  }
  return lines;
}

const Entry& choose_usable(const Inventory& inventory, const Selector& selector) {
  const auto entries = candidates(inventory, selector);
  const auto usable = std::find_if(entries.begin(), entries.end(), std::mem_fn(&Entry::is_usable));
  if (usable == entries.end()) {
    fail<UsageError>("the run {} has no such checkpoint that is sound",
                     quote_path(inventory.folder().path));
  }
  return **usable;
}

Fallback::Fallback(std::span<const std::string> names, const Attempt& attempt) {
  for (std::size_t at = 0; at < names.size() && !chosen_; ++at) {
    if (const std::string problem = attempt(at); problem.empty()) {
      chosen_ = at;
    } else {
      passed_over_ += compose("\n  {}: {}", printable(names[at]), problem);
    }
  }
}

void Fallback::require_sound(std::string_view action, std::string_view remedy) const {
  if (!chosen_ && !passed_over_.empty()) {
    fail<DamagedError>("cannot {}, because every checkpoint that could serve is damaged:{}\n{}",
                       action, passed_over_, remedy);
  }
}

std::vector<std::string> names_of(Entries entries) {
  std::vector<std::string> names;
  for (const Entry* entry : entries) {
    names.push_back(entry->name);
  }
  return names;
}

}  // namespace waypost
