#include "foreign/compat_folder.hpp"

#include <algorithm>
#include <cerrno>
#include <set>

#include "foreign/compat_rewritten.hpp"
#include "foreign/conventions.hpp"
#include "foreign/layouts/scan.hpp"
#include "foreign/layouts/survey.hpp"

namespace waypost {
namespace {

CheckpointMember checked_member(const Folder& folder, const Entry& entry, const Member& member) {
  CheckpointMember file{member.name, member_path(folder, entry, member), false};
  try {
    const auto info = folder.fs.stat(file.path, Links::Resolve);
    const bool cheap = member.has_trailer || member.imported;
    file.intact =
        info && info->size == member.size && (!cheap || is_member(folder.fs, file.path, member));
  } catch (const IoError& error) {
    if (error.code() != ENOENT) {  // Otherwise a writer has just moved it.
      throw;
    }
  }
  return file;
}

FolderCheckpoint checkpoint_of(const Folder& folder, const Entry& entry, Members members) {
  const Record& record = entry.record;
  FolderCheckpoint checkpoint{entry.name, {}, {}, record.metrics, record.commit, entry.status};
  if (record.step != kNoStep) {
    checkpoint.step = record.step;
  }
  checkpoint.old = record.is_imported();
  checkpoint.pinned = entry.pinned;
  if (entry.lacks_manifest) {  // A job must find it to resume from, before any writer restores it.
    checkpoint.status = EntryStatus::Current;
  }
  if (members == Members::Check && entry.status == EntryStatus::Damaged &&
      is_rewritten(folder, entry)) {  // The next writer records its new files.
    checkpoint.status = EntryStatus::Current;
  }
  if (entry.shape == Shape::File) {
    checkpoint.files.push_back(
        {entry.name, folder.path / entry.name, !entry.integrity.is_damaged()});
    return checkpoint;
  }
  for (const Member& member : record.members) {
    checkpoint.files.push_back(members == Members::Check
                                   ? checked_member(folder, entry, member)
                                   : CheckpointMember{member.name, folder.path / member.name,
                                                      !entry.integrity.is_damaged()});
  }
  return checkpoint;
}

FolderCheckpoint checkpoint_of(const Folder& folder, const layouts::Found& found) {
  FolderCheckpoint checkpoint{found.id, {}, found.step, found.metrics};
  checkpoint.old = true;
  checkpoint.was_best = found.was_best;
  // A checkpoint that only lacks some files may do, since only the caller knows which it needs.
  if (!found.is_sound() && !found.partial) {
    checkpoint.status = EntryStatus::Damaged;
  }
  for (const std::string& name : found.files) {
    checkpoint.files.push_back({name, folder.path / name});
  }
  return checkpoint;
}

// Sorted. A writer may have imported or replaced some since its scan.
std::vector<std::string> unclaimed_names(const Inventory& inventory, const CompatListing& listing) {
  std::set<std::string> names(inventory.foreign().begin(), inventory.foreign().end());
  for (const FolderCheckpoint& checkpoint : listing.checkpoints) {
    for (const CheckpointMember& file : checkpoint.files) {
      names.erase(file.name);
    }
  }
  return {names.begin(), names.end()};
}

// Whether a checkpoint that the convention governs was saved or imported, and is still here.
bool has_committed(const Inventory& inventory, const Convention& convention) {
  return std::ranges::any_of(inventory.entries(), [&](const Entry& entry) {
    return entry.is_own() && is_governed_by(convention, entry);
  });
}

// The saves' own rules come first, since a writer replaces the settings as it opens the folder.
std::optional<Mode> mode_so_far(const Inventory& inventory, const Convention& convention) {
  const auto& entries = inventory.entries();
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    for (const KeepRule& rule : entry->record.rules) {
      const auto* best = std::get_if<Best>(&rule);
      if (best != nullptr && entry->status == EntryStatus::Current &&
          is_governed_by(convention, *entry)) {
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
                  CompatListing& listing) {
  auto unclaimed = unclaimed_names(inventory, listing);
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
      listing.checkpoints.push_back(checkpoint_of(inventory.folder(), found));
    }
  }
  if (!has_committed(inventory, convention)) {
    listing.mode = survey.mode;
  }
}

}  // namespace

CompatListing list_compat_folder(const Inventory& inventory, const Convention& convention,
                                 Members members) {
  CompatListing listing{{}, mode_so_far(inventory, convention)};
  for (const Entry& entry : inventory.entries()) {
    listing.checkpoints.push_back(checkpoint_of(inventory.folder(), entry, members));
  }
  if (!convention.layout.empty()) {
    add_surveyed(inventory, convention, listing);
  }
  return listing;
}

CompatListing list_compat_folder(FileSystem& fs, const Path& path, const Convention& convention) {
  fs.revalidate(absolute_path(path));
  if (!fs.stat(path, Links::Resolve)) {
    return {};
  }
  Inventory inventory(existing_folder(fs, path));
  inventory.rescan();
  return list_compat_folder(inventory, convention, Members::Check);
}

}  // namespace waypost
