#include "catalog/retention/retirer.hpp"

#include <algorithm>

#include "catalog/naming.hpp"
#include "catalog/retention/links.hpp"
#include "catalog/retention/removal.hpp"
#include "catalog/state/locks.hpp"
#include "value/messages.hpp"

namespace waypost {

void Retirer::warn_once(const std::string& message) {
  if (warned_.insert(message).second) {
    warn(message);
  }
}

void Retirer::warn_of_damaged_bookkeeping() {
  for (const BookkeepingDamage& damage : inventory_.bookkeeping_damage()) {
    warn_once(damage.text());
  }
}

void Retirer::or_warn(const char* what, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    warn_once(compose("{} {}: {}", what, pruning_ ? "failed" : "is put off until the next save",
                      error.what()));
  }
}

void Retirer::recover(bool alone) {
  const Folder& folder = inventory_.folder();
  const auto lock = take_short_lock(folder);
  inventory_.rescan();
  warn_of_damaged_bookkeeping();
  // A killed writer may have renamed a checkpoint without syncing. Others will go in its favour.
  folder.fs.sync_directory(folder.path);
  for (const Entry& entry : inventory_.entries()) {
    if (entry.shape == Shape::Group) {
      settle_group(folder, entry.record);
    }
  }
  remains_ = find_leftovers(folder, alone);
  for (const Path& leftover : remains_) {
    const std::string name = leftover.stem().stem().native().substr(1);  // ".<name>.<id>.<kind>"
    // One that was being retired is in the journal.
    if (Naming(inventory_.settings().filename).match(name) &&
        inventory_.journal().last_save_as(name) == nullptr) {
      unfinished_.push_back(name);
    }
  }
  destroy_remains();
  or_warn("recording the history", [&] { record_history(); });
  move_links();
}

void Retirer::tidy() {
  or_warn("retiring old checkpoints", [&] {
    // Verifying takes long, so it is done without the short lock, and the verdict is made anew.
    while (const Entry* doubted = retire_or_doubt()) {
      verify(*doubted);
    }
  });
  destroy_remains();
}

void Retirer::verify(const Entry& doubted) {
  const Path anchor = anchor_path(inventory_.folder(), doubted.name, doubted.shape);
  const auto is_gone = [&] { return !inventory_.folder().fs.stat(anchor, Follow::Yes); };
  std::optional<Report> found;
  try {
    found = verify_entry(inventory_.folder(), doubted);
  } catch (const IoError&) {
    if (!is_gone()) {
      throw;
    }
  }
  if (!found || is_gone()) {
    inventory_.rescan();  // Another process retired it meanwhile, which is no damage.
    return;
  }
  const Report& report = *found;
  if (!report.ok()) {
    warn(compose("{} is damaged: {}. It stays in the folder, and no longer counts",
                 quote_path(inventory_.folder().path / doubted.name), report.problems.front()));
  }
  record_integrity(doubted.name, Integrity::from(report));
}

const Entry* Retirer::first_unverified(std::span<const Entry* const> entries) {
  const auto found = std::find_if(entries.begin(), entries.end(),
                                  [](const Entry* entry) { return !entry->integrity.is_sound(); });
  return found == entries.end() ? nullptr : *found;
}

std::vector<const Entry*> Retirer::spare_held(std::vector<const Entry*>& unwanted) const {
  const Folder& folder = inventory_.folder();
  const auto place = unwanted.empty() ? std::nullopt : last_place(folder);
  std::vector<const Entry*> held;
  std::erase_if(unwanted, [&](const Entry* entry) {
    const bool awaited = place && entry->record.commit > *place &&
                         entry->status == EntryStatus::Current &&
                         lacks_a_score(*entry, inventory_.settings().rules);
    if (!awaited && !is_held(folder, entry->record.commit)) {
      return false;
    }
    held.push_back(entry);
    return true;
  });
  return held;
}

std::vector<const Entry*> Retirer::candidates() const {
  auto entries = inventory_.current();
  std::erase_if(entries,
                [&](const Entry* entry) { return scope_ && !scope_->contains(entry->name); });
  return entries;
}

bool Retirer::would_keep(const Metrics& metrics, std::int64_t step) const {
  Entry next;
  next.record.metrics = metrics;
  next.record.step = step;
  auto entries = candidates();
  entries.push_back(&next);
  const Settings& settings = inventory_.settings();
  const RetentionPlan verdict = judge(entries, settings.rules, settings.convention);
  return settings.rules.empty() ||
         std::any_of(verdict.reasons.begin(), verdict.reasons.end(),
                     [&](const Reason& reason) { return reason.entry == &next; });
}

const Entry* Retirer::retire_or_doubt() {
  const auto lock = take_short_lock(inventory_.folder());
  inventory_.refresh();
  const auto decide = [&] {
    const auto& rules = inventory_.settings().rules;
    RetentionPlan verdict = judge(candidates(), rules, inventory_.settings().convention);
    std::erase_if(verdict.unwanted, [&](const Entry* entry) {
      return entry->name == spared_ || (!scope_ && !are_same_rules(entry->record.rules, rules));
    });
    spare_held(verdict.unwanted);
    if (verdict.unwanted.empty()) {
      verdict.successors.clear();
    }
    return verdict;
  };
  const auto are_unchanged = [&](std::span<const Entry* const> entries) {
    return std::all_of(entries.begin(), entries.end(),
                       [&](const Entry* entry) { return inventory_.is_unchanged(*entry); });
  };
  // Only the files that this decision rests on are looked at, so a save costs the same in a large
  // run.
  RetentionPlan verdict = decide();
  const Entry* best = inventory_.best();
  if (!are_unchanged(verdict.unwanted) || !are_unchanged(spot_checks(verdict, ++turn_)) ||
      (best != nullptr && !inventory_.is_unchanged(*best))) {
    inventory_.rescan();
    verdict = decide();
  }
  or_warn("recording the history", [&] { record_history(); });
  warn_of_damaged_bookkeeping();
  const bool links_moved = move_links();
  // With a follower at work, the metric is probably on its way.
  if (verdict.absent_metric && !last_place(inventory_.folder())) {
    warn_once(compose(
        "no checkpoint in {} has the metric {} that a Best rule ranks by, so none is retired; "
        "pass it to save or report, or correct the rule",
        quote_path(inventory_.folder().path), quote(*verdict.absent_metric)));
  }
  if (const Entry* doubted = first_unverified(verdict.successors)) {
    return doubted;
  }
  if (links_moved) {  // Otherwise one could be left pointing at nothing.
    retire(verdict.unwanted);
  }
  return nullptr;
}

void Retirer::report(std::uint64_t commit, const Metrics& metrics) {
  Event event{Event::Type::Reported, {}};
  event.record.run_id = inventory_.settings().run_id;
  event.record.commit = commit;
  event.record.metrics = metrics;
  inventory_.journal().append(event);
  inventory_.journal().sync();
  inventory_.refresh();
  move_links();
}

void Retirer::record_integrity(const std::string& name, const Integrity& integrity) {
  const Entry* entry = inventory_.find(name);
  if (entry == nullptr) {
    return;
  }
  Event event{Event::Type::Damaged, {}, entry->info.size, entry->modified_ns(), integrity.reason()};
  event.record.name = name;
  const bool news = integrity.reason() != entry->integrity.reason();
  inventory_.set_integrity(name, integrity);
  if (news && !dry_run_) {
    or_warn("recording damage", [&] {
      const auto lock = take_short_lock(inventory_.folder());
      inventory_.journal().append(event);
      if (!pruning_) {  // A prune's inventory may be behind the writer's; it moves them later.
        inventory_.refresh();
        move_links();
      }
    });
  }
}

void Retirer::record_history() {
  const auto& entries = inventory_.entries();
  auto entry = std::partition_point(entries.begin(), entries.end(), [&](const Entry& each) {
    return each.record.commit <= recorded_through_;
  });
  std::vector<Event> saves;
  std::uint64_t through = recorded_through_;
  for (; entry != entries.end(); ++entry) {
    if (!entry->is_usable()) {
      continue;
    }
    through = entry->record.commit;
    if (!inventory_.journal().saves().contains(through)) {
      saves.push_back({Event::Type::Saved, entry->record, entry->size});
    }
  }
  inventory_.journal().append(saves);
  recorded_through_ = through;
}

bool Retirer::move_links(std::span<const Entry* const> leaving) {
  bool moved = false;
  or_warn("moving the links", [&] {
    for (const std::string& warning : update_links(inventory_, leaving)) {
      warn_once(warning);
    }
    moved = true;
  });
  return moved;
}

void Retirer::retire(std::span<const Entry* const> entries) {
  if (entries.empty()) {
    return;
  }
  // The journal is about to be the only trace of them.
  or_warn("syncing the history", [&] { inventory_.journal().sync(); });
  std::vector<std::string> names;
  for (const Entry* entry : entries) {
    or_warn("retiring a checkpoint", [&] {
      remains_.push_back(withdraw(inventory_.folder(), *entry));
      names.push_back(entry->name);
      withdrawals_unsynced_ = withdrawals_unsynced_ || entry->shape == Shape::File;
    });
  }
  inventory_.erase(names);
}

void Retirer::destroy_remains() {
  if (withdrawals_unsynced_) {
    // Freed blocks can be reused at once, so a name that a power cut brought back would be damaged.
    or_warn("freeing space", [&] {
      inventory_.folder().fs.sync_directory(inventory_.folder().path);
      withdrawals_unsynced_ = false;
    });
    if (withdrawals_unsynced_) {
      return;
    }
  }
  std::erase_if(remains_, [&](const Path& remains) {
    bool gone = false;
    or_warn("freeing space", [&] {
      destroy(inventory_, remains);
      gone = true;
    });
    return gone;
  });
}

}  // namespace waypost
