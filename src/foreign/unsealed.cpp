#include "foreign/unsealed.hpp"

#include <algorithm>

#include "foreign/layouts/names.hpp"

namespace waypost {

std::vector<layouts::Found> find_unsealed(const Inventory& inventory) {
  const Settings& settings = inventory.settings();
  const auto& foreign = inventory.foreign();
  // A folder that was copied without `.waypost` has no settings.
  if ((!settings.filename.empty() && settings.convention.layout != kTrainerLayout) ||
      std::none_of(foreign.begin(), foreign.end(), layouts::trainer_step)) {
    return {};
  }
  auto found = layouts::survey_as(kTrainerLayout, inventory.folder()).checkpoints;
  std::erase_if(found, [&](const layouts::Found& each) {
    return !std::binary_search(foreign.begin(), foreign.end(), each.id);
  });
  return found;
}

std::vector<TrainerCandidate> trainer_candidates(const Inventory& inventory,
                                                 const std::vector<layouts::Found>& unsealed) {
  const Entry* head = inventory.head();
  const Lineage lineage = inventory.lineage();
  const bool is_rewound = inventory.rewind() != nullptr;
  std::vector<TrainerCandidate> candidates;
  for (const Entry& entry : inventory.entries()) {
    if (const auto step = layouts::trainer_step(entry.name);
        step && entry.shape == Shape::Directory) {
      const std::uint64_t commit = entry.record.commit;
      const bool abandoned = entry.status != EntryStatus::Copy && lineage.abandons(commit);
      const bool is_asked_for = is_rewound && commit == lineage.parent;
      candidates.push_back({entry.name, &entry, nullptr, *step, abandoned,
                            entry.record.has_diverged() && !is_asked_for});
    }
  }
  for (const layouts::Found& found : unsealed) {
    // With no commit number, only its age tells an earlier run's from this one's next.
    const std::int64_t step = found.step.value_or(0);
    const bool earlier_run = head != nullptr && step > head->record.step && !found.files.empty() &&
                             found.modified_ns / 1000 < head->record.time_us;
    const Entry* latest = inventory.latest();
    const bool undone = is_rewound && latest != nullptr && step > latest->record.step;
    candidates.push_back({found.id, nullptr, &found, step, earlier_run || undone});
  }
  // Each seal abandons those with a higher step, so among the rest steps follow commits.
  std::stable_sort(candidates.begin(), candidates.end(), [](const auto& a, const auto& b) {
    return std::tie(a.left_behind, b.step) < std::tie(b.left_behind, a.step);
  });
  return candidates;
}

std::optional<std::string> newest_trainer_name(const Inventory& inventory,
                                               const std::vector<layouts::Found>& unsealed) {
  for (const TrainerCandidate& each : trainer_candidates(inventory, unsealed)) {
    if (each.entry != nullptr ? !each.entry->integrity.is_damaged() : each.unsealed->is_sound()) {
      return each.name;
    }
  }
  return std::nullopt;
}

}  // namespace waypost
