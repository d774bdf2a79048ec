#include "foreign/compat_rewritten.hpp"

#include <algorithm>
#include <set>

#include "catalog/state/manifest.hpp"
#include "format/reader.hpp"

namespace waypost {
namespace {

// The notes of a file tell which save wrote it. There are none unless checksums prove it sound.
std::optional<std::string> notes_if_sound(FileSystem& fs, const Path& path) {
  const Reader reader(fs, path, Check::WhatIsRead);
  const Report report = reader.verify();
  return report.ok() && report.checksummed ? std::optional(reader.index().notes) : std::nullopt;
}

// A save writes the manifest last, so a newer member has been touched since. Copying a folder does
// that too, so it counts only where a member's end is enough to compare.
bool may_have_changed(const Entry& entry) {
  const auto is_told_by_its_end = [](const Member& member) {
    return member.has_trailer || member.imported;
  };
  return entry.integrity.is_damaged() ||
         (entry.modified_ns() > entry.info.modified_ns &&
          std::ranges::all_of(entry.record.members, is_told_by_its_end));
}

bool has_only_new_files_of_one_save(const Folder& folder, const Entry& entry) {
  for (const Member& member : entry.record.members) {
    if (is_member(folder.fs, member_path(folder, entry, member), member)) {
      return false;
    }
  }
  std::set<std::optional<std::string>> saves;
  for (const Member& member : entry.record.members) {
    saves.insert(notes_if_sound(folder.fs, member_path(folder, entry, member)));
  }
  return saves.size() == 1 && saves.begin()->has_value();
}

}  // namespace

bool is_rewritten(const Folder& folder, const Entry& entry) {
  if (entry.shape != Shape::Group || !entry.is_own() || !may_have_changed(entry)) {
    return false;
  }
  try {
    return has_only_new_files_of_one_save(folder, entry);
  } catch (const Error&) {
    return false;  // An old file that is damaged or cannot be read must not stop a save.
  }
}

void record_rewritten_groups(Catalog& catalog) {
  const Folder& folder = catalog.folder();
  bool changed = false;
  for (const Entry& entry : catalog.inventory().entries()) {
    if (!is_rewritten(folder, entry)) {
      continue;
    }
    Record record = entry.record;
    for (Member& member : record.members) {
      const Path path = folder.path / member.name;
      folder.fs.open(path, OpenMode::Read)->sync();  // Others may be retired in its favour.
      member = describe_old_file(folder.fs, path, member.name);
    }
    const MetadataLock lock(folder);
    const Path manifest = anchor_path(folder, entry.name, entry.shape);
    if (folder.stat(manifest)) {  // Otherwise a pruner has just retired it.
      replace_file(folder.fs, manifest, manifest_producer(record), Scratch::Catalog);
    }
    changed = true;
  }
  if (changed) {
    catalog.rescan();
  }
}

}  // namespace waypost
