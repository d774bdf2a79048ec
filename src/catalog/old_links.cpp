#include "catalog/old_links.hpp"

#include "value/messages.hpp"

namespace waypost {
namespace {

// Null unless the file is a copy of a checkpoint that was taken in.
const Entry* old_original_of(const Inventory& inventory, const Path& file, std::uint64_t size) {
  for (const Entry& entry : inventory.entries()) {
    const auto& members = entry.record.members;
    if (entry.is_sound() && members.size() == 1 && members.front().taken_in && entry.size == size &&
        is_member(inventory.folder().fs, file, members.front())) {
      return &entry;
    }
  }
  return nullptr;
}

void set_old_link_aside(const Folder& folder, const std::string& name) {
  Path aside = folder.path / ("old-" + name);
  for (int nth = 2; folder.fs.stat(aside, Follow::No); ++nth) {
    aside = folder.path / compose("old{}-{}", nth, name);
  }
  folder.fs.rename(folder.path / name, aside, Overwrite::No);
  folder.fs.sync_directory(folder.path);
  warn(compose("{} was a file of its own, so it is now {}, and the name is kept up to date",
               quote_path(folder.path / name), quote_path(aside.filename())));
}

// True if the name holds a copy of `keep_copy_of`.
bool clear_old_link(const Inventory& inventory, const std::string& name,
                    const Entry* keep_copy_of) {
  const Folder& folder = inventory.folder();
  const Path link = folder.path / name;
  const auto info = name.empty() ? std::nullopt : folder.fs.stat(link, Follow::No);
  if (!info || info->type != FileType::Regular || embedded_record(*open_source(folder.fs, link))) {
    return false;
  }
  const Entry* original = old_original_of(inventory, link, info->size);
  if (original != nullptr && original == keep_copy_of) {
    return true;
  }
  if (original != nullptr && (original->verified || verify_entry(folder, *original).ok())) {
    folder.fs.remove(link);
  } else {
    set_old_link_aside(folder, name);
  }
  return false;
}

}  // namespace

bool clear_old_links(const Inventory& inventory) {
  const Settings& settings = inventory.settings();
  if (settings.convention.layout.empty()) {
    return false;
  }
  clear_old_link(inventory, settings.latest_link, nullptr);
  const Entry* best = inventory.best();
  return best != nullptr && clear_old_link(inventory, settings.best_link, best);
}

}  // namespace waypost
