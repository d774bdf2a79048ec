#include "run/mirror/sending.hpp"

#include <algorithm>

#include "catalog/retention/plan.hpp"

namespace waypost {

std::vector<Transfer> missing(Mirror& mirror) {
  mirror.local().rescan();
  const bool conflict = mirror.conflicts();
  if (mirror.is_ahead() && !conflict) {
    return {};
  }
  const Inventory both = mirror.merged();
  const auto unwanted = plan_retention(both).unwanted;
  std::vector<Transfer> transfers;
  for (auto entry = mirror.local().entries().rbegin(); entry != mirror.local().entries().rend();
       ++entry) {
    const Entry* judged = both.find(entry->name);
    const Entry* theirs = mirror.remote().find(entry->name);
    const bool same = theirs != nullptr && is_same_save(theirs->record, entry->record);
    if (entry->is_usable() && judged != nullptr && !(same && theirs->is_usable()) &&
        (judged->status == EntryStatus::Current || judged->pinned) &&
        std::find(unwanted.begin(), unwanted.end(), judged) == unwanted.end()) {
      transfers.push_back(mirror.transfer_of(*entry));
      transfers.back().blocked = !same && mirror.names().contains(entry->name);
    }
  }
  return transfers;
}

bool is_fit_to_send(Mirror& mirror, const Transfer& transfer) {
  const Entry* entry = mirror.local().find(transfer.name);
  if (entry != nullptr && !mirror.local().is_unchanged(*entry)) {  // It may have been made slim.
    mirror.local().rescan();
    entry = mirror.local().find(transfer.name);
  }
  if (entry != nullptr && mirror.transfer_of(*entry).keys != transfer.keys) {
    return false;
  }
  if (entry != nullptr && !mirror.verify_here(*entry)) {
    mirror.warn_once(compose("{} is damaged: {}. It is not uploaded",
                             quote_path(mirror.local().folder().path / entry->name),
                             entry->integrity.reason()));
    return false;
  }
  return entry != nullptr;
}

bool confirm(Mirror& mirror, const Transfer& transfer) {
  Inventory& remote = mirror.remote();
  remote.erase({transfer.name});  // The upload may have repaired it, so what was known is void.
  remote.rescan();
  const Entry* theirs = remote.find(transfer.name);
  if (theirs == nullptr || !theirs->is_usable() || theirs->record.commit != transfer.commit) {
    return false;
  }
  remote.set_integrity(transfer.name, Integrity::sound());
  return true;
}

std::vector<Transfer> to_replace_by_slim(Mirror& mirror) {
  std::vector<Transfer> transfers;
  const RetentionPlan plan = plan_retention(mirror.remote());
  if (plan.unverified() != nullptr || mirror.local().has_damaged_settings()) {
    return transfers;
  }
  mirror.local().rescan();
  for (const auto& [theirs, only] : plan.to_slim) {
    const Entry* ours = mirror.local().find(theirs.name);
    if (ours != nullptr && ours->is_usable() && is_same_save(ours->record, theirs.record) &&
        ours->record.slim == only) {
      transfers.push_back(mirror.transfer_of(*ours));
    }
  }
  return transfers;
}

std::pair<std::vector<Transfer>, std::optional<Transfer>> retirement(Mirror& mirror) {
  if (mirror.local().has_damaged_settings()) {  // The mirror is judged by the folder's rules.
    return {};
  }
  const RetentionPlan plan = plan_retention(mirror.remote());
  std::vector<Transfer> unwanted;
  for (const Entry* entry : plan.retirable()) {
    unwanted.push_back(mirror.transfer_of(*entry));
  }
  const Entry* unverified = plan.unverified();
  return {unwanted,
          unverified == nullptr ? std::nullopt : std::optional(mirror.transfer_of(*unverified))};
}

}  // namespace waypost
