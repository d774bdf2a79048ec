#include "catalog/lineage.hpp"

#include <algorithm>
#include <utility>

#include "value/messages.hpp"

namespace waypost {
namespace {

void abandon_from(Lineage& lineage, std::uint64_t first, std::uint64_t last) {
  if (first <= last) {
    std::erase_if(lineage.abandoned,
                  [&](const CommitRange& range) { return range.first >= first; });
    lineage.abandoned.push_back({first, last});
  }
}

}  // namespace

Lineage lineage_after(const Inventory& inventory,
                      const std::function<bool(const Entry&)>& leaves_behind) {
  Lineage before = inventory.lineage();
  if (!leaves_behind) {
    return before;
  }
  Lineage lineage{0, before.abandoned};
  bool in_a_range = false;
  for (const Entry& entry : inventory.entries()) {
    const std::uint64_t commit = entry.record.commit;
    if (!entry.is_own() || before.abandons(commit)) {
      continue;
    }
    if (!leaves_behind(entry)) {
      lineage.parent = commit;
      in_a_range = false;
    } else if (std::exchange(in_a_range, true)) {
      lineage.abandoned.back().last = commit;
    } else {
      lineage.abandoned.push_back({commit, commit});
    }
  }
  return lineage;
}

void rewind_to(const MetadataLock& lock, Inventory& inventory, const Entry& entry) {
  Event event{Event::Type::Rewound, {}};
  event.record.run_id = inventory.settings().run_id;
  event.record.commit = inventory.next_commit() - 1;
  event.record.lineage = {entry.record.commit, entry.record.lineage.abandoned};
  abandon_from(event.record.lineage, entry.record.commit + 1, event.record.commit);
  lock.folder().sync_commits();  // A killed writer may have renamed the checkpoint without syncing.
  inventory.journal().append(lock, event);
  inventory.journal().sync(lock);
  inventory.refresh();
}

Position::Position(const Inventory& inventory) : folder_(inventory.folder().path) {
  if (const Entry* head = inventory.head()) {
    const Entry* latest = inventory.rewind() == nullptr ? nullptr : inventory.latest();
    floor_ = (latest == nullptr ? head : latest)->record.step;
    lineage_ = lineage_after(inventory);
    // Later saves that only a mirror has are no ancestors of the next.
    abandon_from(lineage_, lineage_.parent + 1, inventory.next_commit() - 1);
  }
}

void Position::check(std::int64_t step) const {
  if (step < 0) {
    fail<UsageError>("a step cannot be negative, and this one is {}", step);
  }
  if (awaits_resume_) {
    fail<UsageError>("the run {} was rewound, and the objects are not restored yet; call resume()",
                     quote_path(folder_));
  }
  if (step < floor_) {
    fail<UsageError>(
        "step {} lies before step {}, the newest in {}. Call resume() to go on from there, "
        "resume(step) to rewind, or choose a new folder to start over",
        step, floor_, quote_path(folder_));
  }
}

Lineage Position::lineage_for(std::int64_t step, std::uint64_t last_commit) const {
  Lineage lineage = lineage_;
  // Counting anew after a resume is a rewind too, and must not retire the later steps.
  const auto later = std::find_if(ancestors_.begin(), ancestors_.end(),
                                  [&](const auto& ancestor) { return ancestor.first > step; });
  if (later != ancestors_.end()) {
    abandon_from(lineage, later->second, last_commit);
  }
  return lineage;
}

void Position::saved(const Record& record) {
  step_ = floor_ = record.step;
  lineage_ = {record.commit, record.lineage.abandoned};
  ancestors_.clear();
}

void Position::move_to(std::int64_t step, Lineage lineage) {
  step_ = step;
  floor_ = 0;
  awaits_resume_ = false;
  lineage_ = std::move(lineage);
}

void Position::resumed(const Inventory& inventory, const Entry* entry, std::int64_t step,
                       std::uint64_t last_commit) {
  step_ = step;
  floor_ = 0;
  awaits_resume_ = false;
  lineage_ =
      entry == nullptr ? Lineage() : Lineage{entry->record.commit, entry->record.lineage.abandoned};
  abandon_from(lineage_, lineage_.parent + 1, last_commit);
  ancestors_.clear();
  for (const Entry& each : inventory.entries()) {
    if (each.is_usable() && !lineage_.abandons(each.record.commit)) {
      ancestors_.emplace_back(each.record.step, each.record.commit);
    }
  }
  for (const auto& [commit, saved] : inventory.journal().saves()) {  // A mirror may have more.
    if (saved.record.run_id == inventory.settings().run_id && !lineage_.abandons(commit)) {
      ancestors_.emplace_back(saved.record.step, commit);
    }
  }
  // Steps only rise along a lineage. A higher one is of a run that was deleted and begun anew.
  std::erase_if(ancestors_, [&](const auto& ancestor) { return ancestor.first > step; });
  std::sort(ancestors_.begin(), ancestors_.end(),
            [](const auto& a, const auto& b) { return a.second < b.second; });
}

}  // namespace waypost
