#include "catalog/retention/links.hpp"

#include <algorithm>
#include <functional>

#include "catalog/retention/ranking.hpp"
#include "io/durable.hpp"
#include "io/memory.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

void copy_file(const Folder& folder, const Entry& entry, const Path& to) {
  const auto source = open_source(folder.fs, folder.path / entry.name);
  const auto produce = [&](Sink& sink) {
    const Buffer buffer(8U << 20U);
    sink.prepare(source->size());
    for (std::uint64_t at = 0; at < source->size(); at += buffer.bytes().size()) {
      const auto chunk = buffer.bytes().first(std::min(buffer.bytes().size(), source->size() - at));
      source->read(at, chunk, Cache::Bypass);
      sink.write(at, chunk);
    }
  };
  replace_file(folder.fs, to, produce, Scratch::Catalog);
}

// False if symbolic links are refused.
bool try_symlink(FileSystem& fs, const std::string& target, const Path& link) {
  ScratchGuard scratch(fs, scratch_path(link, Scratch::Catalog));
  try {
    fs.symlink(target, scratch.path());
  } catch (const IoError& error) {
    if (means_unsupported(error.code()) || error.code() == EIO) {  // rclone answers EIO.
      return false;
    }
    throw;
  }
  fs.rename(scratch.path(), link, Overwrite::Yes);
  scratch.release();
  fs.sync_directory(link.parent_path());
  return true;
}

// Whether a file is a copy of a checkpoint that is still here and sound, or of one that it
// replaced.
bool is_spare_copy(const Record& copied, const Entry* original) {
  return original != nullptr && original->is_usable() && original->record.run_id == copied.run_id &&
         original->record.commit >= copied.commit;
}

// Null unless the file is a copy of a checkpoint that was imported.
const Entry* old_original_of(const Inventory& inventory, const Path& file, std::uint64_t size) {
  for (const Entry& entry : inventory.entries()) {
    const auto& members = entry.record.members;
    if (entry.is_usable() && members.size() == 1 && members.front().imported &&
        entry.size == size && is_member(inventory.folder().fs, file, members.front())) {
      return &entry;
    }
  }
  return nullptr;
}

void set_old_link_aside(const Folder& folder, const std::string& name) {
  const Path aside =
      folder.path / free_name("old", "", "-" + name, std::bind_front(&Folder::has_name, &folder));
  folder.fs.rename(folder.path / name, aside, Overwrite::No);
  folder.fs.sync_directory(folder.path);
  warn(compose("{} was a file of its own, so it is now {}, and the name is kept up to date",
               quote_path(folder.path / name), quote_path(aside.filename())));
}

enum class Occupant : std::uint8_t { None, UpToDate, Stale, Foreign };

// For another program's plain file under a link's name. Frees the name, unless the file can stay.
Occupant settle_old_link(const Inventory& inventory, const std::string& name, std::uint64_t size,
                         const Entry* target, bool may_copy) {
  const Folder& folder = inventory.folder();
  if (may_copy && target == nullptr) {
    return Occupant::Foreign;  // Nothing else says which checkpoint is best.
  }
  const Entry* original = old_original_of(inventory, folder.path / name, size);
  if (may_copy && original == target) {
    return Occupant::UpToDate;
  }
  if (original != nullptr &&
      (original->integrity.is_sound() || verify_entry(folder, *original).ok())) {
    return Occupant::Stale;
  }
  set_old_link_aside(folder, name);
  return Occupant::None;
}

Occupant settle_occupant(const Inventory& inventory, const std::string& name, const Entry* target,
                         bool may_copy) {
  const Folder& folder = inventory.folder();
  const Path link = folder.path / name;
  const auto info = folder.stat(link, Links::Keep);
  if (!info) {
    return Occupant::None;
  }
  if (info->type == FileType::Symlink) {
    const bool right = target != nullptr && folder.fs.read_link(link) == target->name;
    return right ? Occupant::UpToDate : Occupant::Stale;
  }
  if (info->type != FileType::Regular) {
    return Occupant::Foreign;
  }
  const auto copied = embedded_record(*open_source(folder.fs, link));
  if (!copied) {
    return inventory.settings().convention.layout.empty()
               ? Occupant::Foreign
               : settle_old_link(inventory, name, info->size, target, may_copy);
  }
  const Entry* original = inventory.find(copied->name);
  if (!is_spare_copy(*copied, original)) {
    return Occupant::Foreign;
  }
  const bool right = may_copy && original == target && copied->commit == target->record.commit &&
                     info->size == target->size;
  return right ? Occupant::UpToDate : Occupant::Stale;
}

// False if the target can be neither linked to nor copied.
bool link_or_copy(const Folder& folder, const Path& link, const Entry& target, bool may_copy) {
  if (target.shape != Shape::Group && try_symlink(folder.fs, target.name, link)) {
    return true;
  }
  if (may_copy && target.shape == Shape::File) {
    copy_file(folder, target, link);
    return true;
  }
  return false;
}

// Returns a warning, or nothing. A change is durable on return, so that a power cut leaves no link
// to a checkpoint that is retired next.
std::optional<std::string> update_link(const Inventory& inventory, const std::string& name,
                                       const Entry* target, bool may_copy) {
  const Folder& folder = inventory.folder();
  const Path link = folder.path / name;
  const Occupant occupant = settle_occupant(inventory, name, target, may_copy);
  if (occupant == Occupant::Foreign && target != nullptr) {
    return compose(
        "{} is not a link of this run, so it is left as it is and not kept up to date; move it "
        "away to get the link back",
        quote_path(link));
  }
  if (occupant == Occupant::UpToDate || occupant == Occupant::Foreign) {
    return std::nullopt;
  }
  std::optional<std::string> warning;
  try {
    if (target != nullptr && link_or_copy(folder, link, *target, may_copy)) {
      return std::nullopt;
    }
  } catch (const IoError& error) {
    // Retiring must go on without the link, and may free the very space that it lacks.
    warning = compose("{} is left out until the next save: {}", quote_path(link), error.reason());
  }
  if (occupant == Occupant::Stale) {
    folder.fs.remove(link);
    folder.fs.sync_directory(folder.path);
  }
  return warning;
}

}  // namespace

std::vector<std::string> update_links(const MetadataLock& /*lock*/, const Inventory& inventory,
                                      Entries leaving) {
  const Settings& settings = inventory.settings();
  const auto is_ours = [&](const Entry& entry) {
    return entry.is_own() && inventory.governs(entry);
  };
  if (!settings.convention.layout.empty() && std::ranges::none_of(inventory.entries(), is_ours)) {
    return {};  // The links are still the other program's.
  }
  const auto stays = [&](const Entry* entry) {
    return !std::ranges::binary_search(leaving, entry);
  };
  auto entries = inventory.governed();
  std::erase_if(entries, std::not_fn(stays));
  const auto rule = inventory.ranking_rule();
  const auto ranked =
      rule ? rank_past_divergence(entries, *rule, settings.convention) : decltype(entries)();
  const Entry* latest = entries.empty() ? inventory.latest() : entries.back();
  if (latest != nullptr && !(stays(latest) && inventory.governs(*latest))) {
    latest = nullptr;
  }

  std::vector<std::string> warnings;
  const auto update = [&](const std::string& name, const Entry* target, bool may_copy) {
    if (auto warning =
            name.empty() ? std::nullopt : update_link(inventory, name, target, may_copy)) {
      warnings.push_back(std::move(*warning));
    }
  };
  const Entry* best = ranked.empty() ? nullptr : ranked.front();
  update(settings.best_link, best, true);
  update(settings.latest_link, latest, false);
  for (const std::string& name : inventory.earlier_links()) {
    update(name, name.starts_with("best") ? best : latest, false);
  }
  return warnings;
}

}  // namespace waypost
