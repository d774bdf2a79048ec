#include "foreign/compat_folder.hpp"

#include <algorithm>
#include <cerrno>
#include <set>

#include "catalog/helpers.hpp"
#include "foreign/layouts/scan.hpp"
#include "foreign/layouts/survey.hpp"

namespace waypost {
namespace {

HeldFile held_member(const Folder& folder, const Entry& entry, const Member& member) {
  HeldFile file{member.name, member_path(folder, entry, member), false};
  try {
    const auto info = folder.fs.stat(file.path, Follow::Yes);
    const bool cheap = member.sealed || member.imported;
    file.intact =
        info && info->size == member.size && (!cheap || is_member(folder.fs, file.path, member));
  } catch (const IoError& error) {
    if (error.code() != ENOENT) {  // Otherwise a writer has just moved it.
      throw;
    }
  }
  return file;
}

FolderCheckpoint holding_of(const Folder& folder, const Entry& entry, Members members) {
  const Record& record = entry.record;
  FolderCheckpoint holding{
      entry.name, {}, {}, record.metrics, record.commit, entry.status, entry.integrity.reason()};
  if (record.step != kNoStep) {
    holding.step = record.step;
  }
  holding.old = !record.members.empty() && record.members.front().imported;
  holding.pinned = entry.pinned;
  if (entry.shape == Shape::File) {
    holding.files.push_back({entry.name, folder.path / entry.name, !entry.integrity.is_damaged()});
    return holding;
  }
  for (const Member& member : record.members) {
    holding.files.push_back(
        members == Members::Check
            ? held_member(folder, entry, member)
            : HeldFile{member.name, folder.path / member.name, !entry.integrity.is_damaged()});
  }
  return holding;
}

FolderCheckpoint holding_of(const Folder& folder, const layouts::Found& found) {
  FolderCheckpoint holding{found.id, {}, found.step, found.metrics};
  holding.old = true;
  holding.was_best = found.was_best;
  // Only the caller knows which files it needs.
  if (!found.is_sound() && !found.partial) {
    holding.status = EntryStatus::Damaged;
    holding.problem = found.problem;
  }
  for (const std::string& name : found.files) {
    holding.files.push_back({name, folder.path / name});
  }
  return holding;
}

// Sorted. A writer may have taken in or replaced some since its scan.
std::vector<std::string> unclaimed_names(const Inventory& inventory,
                                         const FolderCheckpoints& holdings) {
  std::set<std::string> names(inventory.foreign().begin(), inventory.foreign().end());
  for (const FolderCheckpoint& holding : holdings.checkpoints) {
    for (const HeldFile& file : holding.files) {
      names.erase(file.name);
    }
  }
  return {names.begin(), names.end()};
}

// The saves' own rules come first, since a writer replaces the settings as it opens the folder.
std::optional<Mode> mode_so_far(const Inventory& inventory, const Convention& convention) {
  const auto& entries = inventory.entries();
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    for (const KeepRule& rule : entry->record.rules) {
      const auto* best = std::get_if<Best>(&rule);
      if (best != nullptr && entry->status == EntryStatus::Current &&
          is_ruled_by(convention, *entry)) {
        return best->mode;
      }
    }
  }
  const Convention& last = inventory.settings().convention;
  const bool known =
      last.layout == convention.layout && last.ranking && has_committed(inventory, convention);
  return known ? std::optional(last.ranking->mode) : std::nullopt;
}

void add_surveyed(const Inventory& inventory, const Convention& convention,
                  FolderCheckpoints& holdings) {
  auto unclaimed = unclaimed_names(inventory, holdings);
  std::erase_if(unclaimed,
                [&](const std::string& name) { return !may_be_named_by(convention, name); });
  // A survey opens every checkpoint in the folder.
  if (layouts::checkpoint_files(inventory.folder(), unclaimed).empty()) {
    return;
  }
  layouts::Survey survey = layouts::survey_as(convention.layout, inventory.folder());
  const auto is_claimed = [&](const std::string& name) {
    return !std::binary_search(unclaimed.begin(), unclaimed.end(), name);
  };
  for (auto* list : {&survey.strays, &survey.checkpoints}) {
    for (layouts::Found& found : *list) {
      std::erase_if(found.files, is_claimed);
      if (found.files.empty()) {
        continue;
      }
      const auto score = survey.metric ? found.metrics.find(*survey.metric) : found.metrics.end();
      if (convention.ranking && score != found.metrics.end()) {
        found.metrics[convention.ranking->metric] = score->second;
      }
      holdings.checkpoints.push_back(holding_of(inventory.folder(), found));
    }
  }
  if (!has_committed(inventory, convention)) {
    holdings.mode = survey.mode;
  }
}

}  // namespace

FolderCheckpoints list_holdings(const Inventory& inventory, const Convention& convention,
                                Members members) {
  FolderCheckpoints holdings{{}, mode_so_far(inventory, convention)};
  for (const Entry& entry : inventory.entries()) {
    holdings.checkpoints.push_back(holding_of(inventory.folder(), entry, members));
  }
  if (!convention.layout.empty()) {
    add_surveyed(inventory, convention, holdings);
  }
  return holdings;
}

}  // namespace waypost
