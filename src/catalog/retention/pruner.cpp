// The part of Retirer that runs on request.
#include <algorithm>
#include <unordered_set>

#include "catalog/helpers.hpp"
#include "catalog/retention/retirer.hpp"
#include "catalog/state/locks.hpp"
#include "io/durable.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Null if holds cannot be seen: no lock file means none, and a dry run may lack the right to write.
std::unique_ptr<FileLock> lock_to_prune(const Folder& folder, bool dry_run) {
  if (!dry_run) {
    make_directories(folder.fs, folder.state());
    return take_short_lock(folder);
  }
  return unless_read_only([&] {
    return folder.fs.stat(folder.locks(), Follow::Yes) ? take_short_lock(folder) : nullptr;
  });
}

// A writer takes a save back if its sync fails, so that counts only once it is in the journal.
std::uint64_t last_settled_commit(const Inventory& inventory) {
  const Folder& folder = inventory.folder();
  const auto& saves = inventory.journal().saves();
  if (folder.fs.stat(folder.writer(), Follow::No)) {
    return saves.empty() ? 0 : saves.rbegin()->first;
  }
  return inventory.next_commit() - 1;
}

std::vector<const Entry*> current_through(const Inventory& inventory, std::uint64_t commit) {
  auto entries = ruled_entries(inventory);
  std::erase_if(entries, [&](const Entry* entry) { return entry->record.commit > commit; });
  return entries;
}

std::vector<Entry> copies_of(std::span<const Entry* const> entries) {
  std::vector<Entry> copies;
  for (const Entry* entry : entries) {
    copies.push_back(*entry);
  }
  return copies;
}

}  // namespace

Pruning Retirer::prune(bool dry_run) {
  pruning_ = true;
  dry_run_ = dry_run;
  inventory_.rescan();  // The slow first scan takes no lock.
  warn_of_damaged_bookkeeping();
  Pruning pruning;
  if (inventory_.head() == nullptr) {
    return pruning;
  }
  // Saves past this commit are left to their writer, or verifying might never catch up with it.
  std::uint64_t horizon = 0;
  std::unique_ptr<FileLock> hold;
  while (const Entry* doubted = prune_or_doubt(horizon, hold, pruning)) {
    verify(*doubted);
  }
  destroy_remains();
  return pruning;
}

void Retirer::remove(const std::set<std::string>& names) {
  {
    const auto lock = take_short_lock(inventory_.folder());
    inventory_.rescan();
    std::vector<const Entry*> unwanted;
    for (const Entry& entry : inventory_.entries()) {
      if (names.contains(entry.name) && !entry.pinned &&
          !is_held(inventory_.folder(), entry.record.commit)) {
        unwanted.push_back(&entry);
      }
    }
    if (move_links(unwanted)) {  // Otherwise one could be left pointing at nothing.
      retire(unwanted);
    }
  }
  destroy_remains();
}

const Entry* Retirer::prune_or_doubt(std::uint64_t& horizon, std::unique_ptr<FileLock>& hold,
                                     Pruning& pruning) {
  const Folder& folder = inventory_.folder();
  const auto lock = lock_to_prune(folder, dry_run_);
  hold.reset();
  inventory_.rescan();
  if (current_through(inventory_, horizon).empty()) {
    horizon = last_settled_commit(inventory_);
  }
  const auto current = current_through(inventory_, horizon);
  const Convention& convention = inventory_.settings().convention;
  RetentionPlan verdict = judge(current, inventory_.settings().rules, convention);
  if (!verdict.unwanted.empty() && hold_different_models(convention, current)) {
    fail<UsageError>(
        "the checkpoints in {} hold different models, so one limit may not be meant for all, and "
        "nothing was removed; use clean() of each Checkpoint object",
        quote_path(folder.path));
  }
  pruning = {{}, {}, {}, verdict.absent_metric};
  if (!current.empty() && !verdict.absent_metric) {
    // By a survivor's own word, so that none goes for a rewind whose saves are all damaged.
    const Lineage& lineage = current.back()->record.lineage;
    for (const Entry& entry : inventory_.entries()) {
      if (entry.status == EntryStatus::Abandoned && !entry.pinned && !entry.in_doubt &&
          lineage.abandons(entry.record.commit) && is_ruled_by(convention, entry)) {
        verdict.unwanted.push_back(&entry);
      }
    }
    std::sort(verdict.unwanted.begin(), verdict.unwanted.end());
  }
  if (lock) {
    pruning.held = copies_of(spare_held(verdict.unwanted));
  }
  if (!verdict.unwanted.empty()) {
    if (const Entry* doubted = first_unverified(find_successors(verdict, current.back()))) {
      // Were a busy writer to retire the newest meanwhile, an older one would stay in its place.
      hold = lock ? take_hold(folder, current.back()->record.commit) : nullptr;
      return doubted;
    }
  }
  pruning.removed = copies_of(verdict.unwanted);
  if (dry_run_) {
    return nullptr;
  }

  folder.fs.sync_directory(folder.path);  // A killed writer may have renamed without syncing.
  if (!folder.fs.stat(folder.writer(), Follow::No)) {
    or_warn("recording the history", [&] { record_history(); });
  }
  if (move_links()) {
    retire(verdict.unwanted);
  }
  std::unordered_set<std::string_view> left;
  for (const Entry& entry : inventory_.entries()) {
    left.insert(entry.name);
  }
  for (Entry& entry : std::exchange(pruning.removed, {})) {
    (left.contains(entry.name) ? pruning.failed : pruning.removed).push_back(std::move(entry));
  }
  return nullptr;
}

}  // namespace waypost
