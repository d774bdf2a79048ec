#include "catalog/retention/pruner.hpp"

#include <unordered_set>
#include <utility>

#include "catalog/recovery.hpp"

namespace waypost {
namespace {

// A writer takes a save back if its sync fails, so that save counts only once the journal has it.
std::uint64_t last_settled_commit(const Inventory& inventory) {
  const auto& saves = inventory.journal().saves();
  if (inventory.folder().has_writer()) {
    return saves.empty() ? 0 : saves.rbegin()->first;
  }
  return inventory.next_commit() - 1;
}

std::vector<Entry> copies_of(Entries entries) {
  std::vector<Entry> copies;
  for (const Entry* entry : entries) {
    copies.push_back(*entry);
  }
  return copies;
}

void slim_one(Slimmer& slimmer, const Slimming& slimming, bool dry_run, Pruning& pruning) {
  const Entry& entry = slimming.entry;
  try {
    std::optional<std::uint64_t> size_bytes;
    if (dry_run) {
      size_bytes = slimmer.size_if_slim(slimming);
    } else if (const auto slim = slimmer.slim(slimming)) {
      size_bytes = slim->size;
    }
    if (size_bytes) {
      pruning.slimmed.push_back(entry);
      pruning.freed_bytes += entry.size - std::min(entry.size, *size_bytes);
    }
  } catch (const Error& error) {
    warn(compose("{} could not be made slim: {}", quote(entry.name), error.what()));
    pruning.failed.push_back(entry);
  }
}

}  // namespace

Pruning prune(Inventory& inventory, bool dry_run,
              const std::function<void(const RetentionPlan&)>& vet, EntryOfFile entry_of) {
  inventory.rescan();  // The slow first scan takes no lock.
  Pruning pruning;
  if (inventory.head() == nullptr) {
    return pruning;
  }
  Retirer retirer(inventory, dry_run ? Retirer::Role::DryRun : Retirer::Role::Pruner);
  // Saves past this commit are left to their writer, or verifying might never catch up with it.
  std::uint64_t horizon = 0;
  const EntryFilter is_settled = [&](const Entry& entry) { return entry.record.commit <= horizon; };
  std::unique_ptr<FileLock> hold;
  const auto retired = retirer.retire([&](const MetadataLock& lock) {
    hold.reset();
    inventory.rescan();
    if (const auto all = inventory.governed(); all.empty() || !is_settled(*all.front())) {
      horizon = last_settled_commit(inventory);
    }
    RetentionPlan plan = retirer.plan(lock, {RetentionOptions::Reach::Abandoned, is_settled});
    if (vet) {
      vet(plan);
    }
    if (plan.unverified() != nullptr) {
      // Were a busy writer to retire the newest meanwhile, an older one would stay in its place.
      hold = lock.take_hold(plan.considered.back()->record.commit);
    }
    if (!dry_run) {  // A killed writer may have renamed a survivor without syncing.
      lock.folder().sync_commits();
      sync_commit_in_place(lock, inventory);
    }
    pruning = {copies_of(plan.retirable()), {}, copies_of(plan.spared), {}, plan.absent_metric};
    return plan;
  });
  const std::unordered_set<std::string_view> gone(retired.begin(), retired.end());
  for (Entry& entry : std::exchange(pruning.removed, {})) {
    (dry_run || gone.contains(entry.name) ? pruning.removed : pruning.failed)
        .push_back(std::move(entry));
  }
  for (const Entry& entry : pruning.removed) {
    pruning.freed_bytes += entry.size;
  }
  hold.reset();
  // A writer may have retired those up to the horizon since, so the slimmer must see later ones.
  Slimmer slimmer(inventory, {RetentionOptions::Reach::Abandoned}, entry_of);
  for (const Slimming& slimming : retirer.take_slimmings()) {
    slim_one(slimmer, slimming, dry_run, pruning);
  }
  if (!dry_run && !pruning.slimmed.empty()) {
    const MetadataLock lock(inventory.folder());
    inventory.rescan();
    retirer.move_links(lock);  // Where links are refused, `best` is a copy.
  }
  return pruning;
}

}  // namespace waypost
