#include "foreign/compat_staging.hpp"

#include <algorithm>
#include <cctype>

#include "catalog/lineage.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

bool has_digit(const Path& text) {
  return text.native().find_first_of("0123456789") != std::string::npos;
}

// "e1.pt", "e1.json" and "e1_ema.pt" are named after "e1.pt", and "e10.pt" is not. A stem without
// the save's number is too little to go by, since all saves may share it.
bool is_named_after(std::string_view file, const Path& save) {
  const bool stem_tells = has_digit(save.stem()) && !has_digit(save.extension());
  const std::string stem = stem_tells ? save.stem() : save;
  return file.starts_with(stem) &&
         (file.size() == stem.size() ||
          std::isalnum(static_cast<unsigned char>(file[stem.size()])) == 0);
}

FileType type_of(FileSystem& fs, const Path& path) {
  return fs.stat(path, Links::Keep).value_or(FileInfo{FileType::Other}).type;
}

}  // namespace

StagedSave::StagedSave(Catalog& catalog, Draft draft)
    : catalog_(catalog),
      fs_(catalog.folder().fs),
      draft_(std::move(draft)),
      name_(draft_.name.value_or("")),
      hidden_(fs_, scratch_path(catalog.folder().path / "staged", Scratch::Catalog)) {
  fs_.make_directory(hidden_.path());
  link_neighbours();
}

void StagedSave::link_neighbours() {
  const Inventory& inventory = catalog_.inventory();
  for (const std::string& name : inventory.foreign()) {
    // A write through a link to a checkpoint would not be atomic.
    if (is_named_after(name, name_) || inventory.find(name) != nullptr) {
      continue;
    }
    try {
      fs_.symlink(way_out() / name, hidden_.path() / name);
      linked_.emplace_back(name);
    } catch (const IoError&) {
      return;  // This file system has no links.
    }
  }
}

std::optional<Path> StagedSave::neighbour_of(const Path& link) const {
  if (type_of(fs_, link) != FileType::Symlink) {
    return std::nullopt;
  }
  const Path target = fs_.read_link(link);
  return target.parent_path() == way_out() ? std::optional(target.filename()) : std::nullopt;
}

void StagedSave::take_renamed_links(const Path& relative, Renames& renames) {
  for (const std::string& name : fs_.list(hidden_.path() / relative)) {
    const Path inner = relative / name;
    const Path path = hidden_.path() / inner;
    const auto neighbour = neighbour_of(path);
    if (neighbour && !has_its_link(*neighbour) && renames.emplace(*neighbour, inner).second) {
      fs_.remove(path);
    } else if (type_of(fs_, neighbour == inner ? catalog_.folder().path / inner : path) ==
               FileType::Directory) {
      take_renamed_links(inner, renames);  // Through a link, this leads into a real folder.
    }
  }
}

// In a rotation such as "b" to "c" and "a" to "b", a name must be left before it is taken.
void StagedSave::rename_neighbours(Renames renames) {
  const Path& folder = catalog_.folder().path;
  while (!renames.empty()) {
    const auto next = std::ranges::find_if(
        renames, [&](const auto& each) { return !renames.contains(each.second); });
    if (next == renames.end()) {
      warn(
          compose("the save swapped {} with another file, but both keep their names; swap them "
                  "after the save",
                  quote_path(folder / renames.begin()->first)));
      return;
    }
    const Path to = folder / next->second;
    make_directories(fs_, to.parent_path());
    fs_.rename(folder / next->first, to, Overwrite::Yes);
    fs_.sync_directory(to.parent_path());
    renames.erase(next);
  }
}

void StagedSave::move_out(const Path& relative) {
  const Path from = hidden_.path() / relative;
  const Path to = catalog_.folder().path / relative;
  const FileType type = type_of(fs_, from);
  if (type == FileType::Directory) {
    make_directories(fs_, to);
    for (const std::string& name : fs_.list(from)) {
      move_out(relative / name);
    }
    fs_.sync_directory(to);
    return;
  }
  if (type == FileType::Symlink) {
    const auto neighbour = neighbour_of(from);
    if (neighbour == relative) {
      return;
    }
    const Path target = neighbour ? hidden_.path() / *neighbour : fs_.read_link(from);
    if (target.native().starts_with(hidden_.path().native())) {  // It would lead nowhere.
      fs_.remove(from);
      fs_.symlink(target.lexically_relative(from.parent_path()), from);
    }
  } else if (type == FileType::Regular) {
    fs_.open(from, OpenMode::Read)->sync();
  }
  fs_.rename(from, to, Overwrite::Yes);
}

void StagedSave::commit() {
  if (!std::ranges::all_of(linked_, [&](const Path& name) { return has_its_link(name); })) {
    Renames renames;
    take_renamed_links({}, renames);
    rename_neighbours(std::move(renames));
  }
  std::vector<std::string> members;
  for (const std::string& name : fs_.list(hidden_.path())) {
    if (is_named_after(name, name_) && !name.starts_with('.') &&
        type_of(fs_, hidden_.path() / name) == FileType::Regular) {
      members.push_back(name);
    } else {
      move_out(name);
    }
  }
  if (members.empty()) {
    fs_.sync_directory(catalog_.folder().path);
    return;
  }
  // The group is named after its first file, which has the save's name if any file does.
  std::ranges::sort(members, {},
                    [&](const std::string& name) { return std::pair(name != name_, name); });
  draft_.name = members.front();
  draft_.lineage = lineage_after(catalog_.inventory());
  const auto transaction = catalog_.begin(draft_);
  for (const std::string& name : members) {
    fs_.rename(hidden_.path() / name, transaction->scratch_path_of(name), Overwrite::Yes);
    transaction->adopt(name);
  }
  catalog_.commit(*transaction);
}

}  // namespace waypost
