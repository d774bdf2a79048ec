#include "catalog/transaction.hpp"

#include <cerrno>
#include <utility>

#include "catalog/state/manifest.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// For use after the rename, when a failure to look must not decide anything.
std::optional<FileInfo> stat_if_possible(FileSystem& fs, const Path& path) {
  try {
    return fs.stat(path, Links::Resolve);
  } catch (const IoError&) {
    return std::nullopt;
  }
}

}  // namespace

const Path& Transaction::scratch_for(const std::string& name) {
  auto found = scratch_.find(name);
  if (found == scratch_.end()) {
    folder_.check_identity();
    const Path path = scratch_path(folder_.path / name, Scratch::Catalog);
    found = scratch_.try_emplace(name, folder_.fs, path).first;
    if (shape_ == Shape::Directory) {
      folder_.fs.make_directory(path);
    }
  }
  return found->second.path();
}

// Where a file may lie that the new file `name` will replace. Empty if it can replace none.
Path Transaction::replaced_by(const std::string& name) const {
  return overwrite_ == Overwrite::Yes && shape_ != Shape::Directory ? folder_.path / name : Path();
}

void Transaction::write(const Producer& produce) {
  if (shape_ != Shape::File) {
    throw UsageError("a checkpoint of several files needs a name for each");
  }
  write_new_file(folder_.fs, scratch_for(record_.name), produce, replaced_by(record_.name));
}

Path Transaction::scratch_of_member(const std::string& member) {
  const bool hidden = shape_ == Shape::Group ? member.starts_with('.') : member == kManifestName;
  if (shape_ == Shape::File || hidden || member.find_first_not_of('.') == std::string::npos ||
      member.find('/') != std::string::npos) {
    fail<UsageError>("{} cannot be a member of the checkpoint {}", quote(member),
                     quote(record_.name));
  }
  return shape_ == Shape::Directory ? scratch_for(record_.name) / member : scratch_for(member);
}

void Transaction::write(const std::string& member, const Producer& produce) {
  write_new_file(folder_.fs, scratch_of_member(member), produce, replaced_by(member));
  enrol(member);
}

Path Transaction::scratch_path_of(const std::string& member) {
  Path path = scratch_of_member(member);
  const Path replaced = replaced_by(member);
  if (!replaced.empty() && stat_if_possible(folder_.fs, replaced) &&
      !folder_.fs.stat(path, Links::Keep)) {
    folder_.fs.create_replacement(path, replaced);
  }
  return path;
}

void Transaction::adopt(const std::string& member) {
  const Path path = scratch_of_member(member);
  const auto file = folder_.fs.open(path, OpenMode::Read);
  if (const Path replaced = replaced_by(member); !replaced.empty()) {
    if (file->size() == 0 && stat_if_possible(folder_.fs, replaced)) {
      throw IoError(ENOENT, path, "nothing was written to the path that was given");
    }
    file->copy_permissions(replaced);
  }
  file->sync();
  enrol(member);
}

void Transaction::adopt_folder(const Path& written, std::vector<Member> members) {
  const Path hidden = scratch_path(path(), Scratch::Catalog);
  scratch_.try_emplace(record_.name, folder_.fs, hidden);
  folder_.fs.rename(written, hidden, Overwrite::No);
  // Where a crash could leave both names, clearing up the old one would empty the checkpoint.
  folder_.fs.sync_directory(written.parent_path());
  record_.members = std::move(members);
}

void Transaction::enrol(const std::string& member) {
  const Path path = scratch_of_member(member);
  record_.members.push_back(describe_member(folder_.fs, path, member));
  if (shape_ == Shape::Group) {
    record_.members.back().scratch = path.filename();
  }
}

Entry Transaction::publish() {
  if (shape_ == Shape::File ? scratch_.empty() : record_.members.empty()) {
    fail<UsageError>("nothing was written for the checkpoint {}", quote(record_.name));
  }
  folder_.check_identity();
  if (shape_ == Shape::Group) {
    publish_group();
  } else {
    publish_by_rename();
  }
  return committed_entry(folder_, record_, shape_, Integrity::sound());
}

void Transaction::publish_by_rename() {
  FileSystem& fs = folder_.fs;
  const Path& from = scratch_for(record_.name);
  if (shape_ == Shape::Directory) {
    write_new_file(fs, from / kManifestName, manifest_producer(record_));
    fs.sync_directory(from);
  }
  fs.rename(from, path(), overwrite_);
  try {
    fs.sync_directory(folder_.path);
  } catch (const IoError&) {
    // A second sync could succeed without writing anything, so the save has failed: take it back.
    if (overwrite_ == Overwrite::No) {
      take_back();
    }
    throw;
  }
  scratch_.at(record_.name).release();
}

void Transaction::take_back() {
  ScratchGuard& guard = scratch_.at(record_.name);
  guard.release();
  folder_.fs.rename(path(), guard.path(), Overwrite::No);
  try {
    // Otherwise a power cut could bring the name back with members missing, or its blocks reused.
    folder_.fs.sync_directory(folder_.path);
  } catch (const IoError&) {
    if (shape_ == Shape::Directory) {  // A file goes all the same, or each try would fill the disk.
      throw;
    }
  }
  remove_tree(folder_.fs, guard.path());
}

// The manifest names the hidden files, so its rename commits them all at once. They get their own
// names afterwards, here or in recovery.
void Transaction::publish_group() {
  FileSystem& fs = folder_.fs;
  const Path manifest = anchor_path(folder_, record_.name, shape_);
  for (const Member& member : record_.members) {
    if (overwrite_ == Overwrite::No && fs.stat(folder_.path / member.name, Links::Keep)) {
      throw IoError(EEXIST, folder_.path / member.name, "would overwrite");
    }
  }
  make_directories(fs, folder_.groups());
  fs.sync_directory(folder_.path);
  const ScratchGuard draft(fs, scratch_path(manifest, Scratch::Catalog));
  write_new_file(fs, draft.path(), manifest_producer(record_));
  note_dropped_members(manifest);
  const auto release_members = [&] {
    for (const Member& member : record_.members) {
      scratch_.at(member.name).release();
    }
  };
  try {
    fs.rename(draft.path(), manifest, overwrite_);
  } catch (const IoError&) {
    if (!stat_if_possible(fs, draft.path())) {  // On a network, it may have happened all the same.
      release_members();
    }
    throw;
  }
  release_members();
  settle_members(folder_, record_, shape_);
}

void Transaction::note_dropped_members(const Path& manifest) {
  if (overwrite_ == Overwrite::No) {
    return;
  }
  Record dropped = record_;
  dropped.members = members_in(folder_.fs, manifest);
  std::erase_if(dropped.members, [&](const Member& old) { return scratch_.contains(old.name); });
  if (!dropped.members.empty()) {
    // The list is harmless if the commit never comes, since the old group then still uses them.
    write_new_file(folder_.fs, dropped_.emplace(retired_manifest_path(folder_)),
                   manifest_producer(dropped));
    folder_.fs.sync_directory(folder_.groups());
  }
}

void settle_members(const Folder& folder, const Record& record, Shape shape) {
  const Path place = shape == Shape::Directory ? folder.path / record.name : folder.path;
  bool moved = false;
  for (const Member& member : record.members) {
    if (member.scratch.empty() || !folder.fs.stat(place / member.scratch, Links::Keep)) {
      continue;
    }
    if (!std::exchange(moved, true)) {
      // Otherwise a power cut could undo the commit, after the files that it replaces are gone.
      folder.fs.sync_directory(anchor_path(folder, record.name, shape).parent_path());
    }
    folder.fs.rename(place / member.scratch, place / member.name, Overwrite::Yes);
  }
  if (moved) {
    folder.fs.sync_directory(place);
  }
}

}  // namespace waypost
