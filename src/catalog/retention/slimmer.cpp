#include "catalog/retention/slimmer.hpp"

#include <algorithm>

#include "catalog/recovery.hpp"
#include "catalog/state/codec.hpp"
#include "catalog/state/manifest.hpp"
#include "catalog/transaction.hpp"
#include "format/dcp/member.hpp"
#include "format/excerpt.hpp"

namespace waypost {
namespace {

constexpr std::string_view kHiddenStem = "slim";

// The next writer would remove what a killed `prune` has left, but a finished run has none.
void remove_copies_of_the_dead(const Folder& folder) {
  for (const std::string& name : folder.fs.list(folder.path)) {
    if (is_scratch_name(name, Scratch::Catalog) && name.starts_with(compose(".{}.", kHiddenStem)) &&
        is_orphaned(folder.fs, folder.path / name)) {
      remove_tree(folder.fs, folder.path / name);
    }
  }
}

Record slim_record(const Slimming& slimming) {
  Record record = slimming.entry.record;
  record.slim = slimming.only;
  record.members.clear();
  return record;
}

// Calls `use` with an excerpt of each file that holds state, and the path of that file.
void for_each_excerpt(const Folder& folder, const Slimming& slimming,
                      const std::function<void(Excerpt&, const Path&)>& use) {
  const Entry& entry = slimming.entry;
  Excerpt::Names wanted(slimming.only.begin(), slimming.only.end());
  wanted.insert({"step", "metrics"});
  if (entry.shape == Shape::File) {
    Excerpt excerpt(folder.fs, folder.path / entry.name, wanted, encode(slim_record(slimming)));
    use(excerpt, folder.path / entry.name);
  }
  for (const Member& member : entry.record.members) {
    if (member.name != kDcpMetadataName) {
      Excerpt excerpt(folder.fs, member_path(folder, entry, member), wanted);
      use(excerpt, member_path(folder, entry, member));
    }
  }
}

void move_members_in(const MetadataLock& lock, Record& record, const Path& hidden) {
  FileSystem& fs = lock.folder().fs;
  const Path place = lock.folder().path / record.name;
  record.members.back().scratch =
      scratch_path(place / kDcpMetadataName, Scratch::Catalog).filename();
  for (const Member& member : record.members) {
    fs.rename(hidden / member.name, place / (member.scratch.empty() ? member.name : member.scratch),
              Overwrite::Yes);
  }
  fs.sync_directory(place);
  lock.confirm();
  replace_file(fs, place / kManifestName, manifest_producer(record), Scratch::Catalog);
}

}  // namespace

std::optional<std::uint64_t> Slimmer::size_if_slim(const Slimming& slimming) {
  const Folder& folder = inventory_.folder();
  // A checkpoint that was moved to another disk and linked back would come back here.
  if (folder.fs.stat(folder.path / slimming.entry.name, Links::Keep).value_or(FileInfo()).type ==
      FileType::Symlink) {
    return std::nullopt;
  }
  if (entry_of_ != nullptr) {
    return size_without_files(slimming);
  }
  std::uint64_t size_bytes = 0;
  Excerpt::Names present;
  for_each_excerpt(folder, slimming, [&](const Excerpt& excerpt, const Path& /*file*/) {
    size_bytes += excerpt.size_bytes();
    present.insert(excerpt.present().begin(), excerpt.present().end());
  });
  return has_entries(slimming, present) ? std::optional(size_bytes) : std::nullopt;
}

bool Slimmer::has_entries(const Slimming& slimming, const Excerpt::Names& present) {
  for (const std::string& name : slimming.only) {
    if (!present.contains(name)) {
      warn_once_(
          compose("a keep rule's `only` names {}, which is no top-level entry, so checkpoints in "
                  "{} stay whole; choose from {}",
                  quote(name), quote_path(inventory_.folder().path),
                  quote_some(std::vector(present.begin(), present.end()))));
      return false;
    }
  }
  return true;
}

bool Slimmer::needs_file(const Slimming& slimming, const Member& member) const {
  const std::string entry = entry_of_(member.name);
  return entry.empty() || std::ranges::count(slimming.only, entry) > 0;
}

std::optional<std::uint64_t> Slimmer::size_without_files(const Slimming& slimming) {
  std::uint64_t size_bytes = 0;
  Excerpt::Names present;
  for (const Member& member : slimming.entry.record.members) {
    size_bytes += needs_file(slimming, member) ? member.size : 0;
    present.insert(entry_of_(member.name));
  }
  present.erase("");
  if (!present.contains("model")) {
    warn_once_(
        compose("the weights in {} are in files that Waypost does not recognize, as with "
                "DeepSpeed, so its checkpoints stay whole",
                quote_path(inventory_.folder().path)));
    return std::nullopt;
  }
  if (!has_entries(slimming, present)) {
    return std::nullopt;
  }
  // The optimizer may lie in files that are not recognized, as DeepSpeed's does. Losing only the
  // small files would end the chance of a resume, and free nothing.
  if (size_bytes >= slimming.entry.size - slimming.entry.size / 100) {
    warn_once_(
        compose("`only` would free less than 1% of the checkpoints in {}, so they stay whole",
                quote_path(inventory_.folder().path)));
    return std::nullopt;
  }
  return size_bytes;
}

std::optional<Entry> Slimmer::remove_files(const Slimming& slimming) {
  const Folder& folder = inventory_.folder();
  const Path place = folder.path / slimming.entry.name;
  const MetadataLock lock(folder);
  if (!is_still_wanted(lock, slimming) || !size_if_slim(slimming)) {
    return std::nullopt;
  }
  Record record = slim_record(slimming);
  std::vector<Member> unneeded;
  for (const Member& member : slimming.entry.record.members) {
    (needs_file(slimming, member) ? record.members : unneeded).push_back(member);
  }
  folder.sync_commits();  // The plan may rest on a save that its writer has yet to sync.
  sync_commit_in_place(lock, inventory_);
  lock.confirm();
  replace_file(folder.fs, place / kManifestName, manifest_producer(record), Scratch::Catalog);
  for (const Member& member : unneeded) {
    folder.fs.remove(place / member.name);
  }
  folder.fs.sync_directory(place);
  return committed_entry(folder, std::move(record), Shape::Directory, slimming.entry.integrity);
}

// The copy gets the permissions of the original.
Record Slimmer::write_copy(const Slimming& slimming, const Path& hidden) const {
  const Folder& folder = inventory_.folder();
  const Entry& entry = slimming.entry;
  Record record = slim_record(slimming);
  std::vector<std::string> members;
  if (entry.shape == Shape::Directory) {
    folder.fs.make_directory(hidden);
  }
  for_each_excerpt(folder, slimming, [&](Excerpt& excerpt, const Path& file) {
    if (entry.shape == Shape::Directory) {
      members.push_back(dcp_member_name(
          std::ssize(members), dcp_generation_of(file.filename().native()).value_or(0) + 1));
    }
    write_new_file(
        folder.fs, members.empty() ? hidden : hidden / members.back(),
        [&](Sink& sink) { excerpt.write(sink); }, file);
  });
  if (entry.shape == Shape::Directory) {
    write_new_file(
        folder.fs, hidden / kDcpMetadataName,
        text_producer(write_dcp_metadata(describe_dcp_members(folder.fs, hidden, members))),
        folder.path / entry.name / kDcpMetadataName);
    members.emplace_back(kDcpMetadataName);
  }
  if (const Report report = verify_file(folder.fs, hidden); !report.ok()) {
    fail<Error>("its slim copy does not read back: {}", report.problems.front());
  }
  for (const std::string& name : members) {
    record.members.push_back(describe_member(folder.fs, hidden / name, name));
  }
  return record;
}

bool Slimmer::is_still_wanted(const MetadataLock& lock, const Slimming& slimming) {
  inventory_.rescan();
  return inventory_.is_unchanged(slimming.entry) &&
         std::ranges::any_of(retirer_.plan(lock, options_).to_slim, [&](const Slimming& now) {
           return now.entry.name == slimming.entry.name &&
                  std::ranges::includes(slimming.only, now.only);
         });
}

std::optional<Entry> Slimmer::slim(const Slimming& slimming) {
  const Folder& folder = inventory_.folder();
  const Entry& entry = slimming.entry;
  if (entry_of_ != nullptr) {
    return remove_files(slimming);
  }
  remove_copies_of_the_dead(folder);
  const ScratchGuard hidden(folder.fs, scratch_path(folder.path / kHiddenStem, Scratch::Catalog));
  Record record;
  try {
    if (!inventory_.is_unchanged(entry) || !size_if_slim(slimming)) {
      return std::nullopt;
    }
    record = write_copy(slimming, hidden.path());
  } catch (const Error&) {
    if (!inventory_.is_unchanged(entry)) {
      return std::nullopt;  // It was retired meanwhile.
    }
    throw;
  }
  inventory_.rescan();  // The slow first scan takes no lock.
  const MetadataLock lock(folder);
  if (!is_still_wanted(lock, slimming)) {
    return std::nullopt;
  }
  folder.sync_commits();  // The plan may rest on a save that its writer has yet to sync.
  if (entry.shape == Shape::File) {
    lock.confirm();
    folder.fs.rename(hidden.path(), folder.path / entry.name, Overwrite::Yes);
    folder.fs.sync_directory(folder.path);
  } else {
    move_members_in(lock, record, hidden.path());
    finish_slimming(lock, {entry.name, entry.shape, record, {}});
  }
  return committed_entry(folder, std::move(record), entry.shape, Integrity::sound());
}

void finish_slimming(const MetadataLock& lock, const Entry& entry) {
  const Folder& folder = lock.folder();
  if (!entry.is_usable()) {
    return;
  }
  settle_members(folder, entry.record, entry.shape);
  const std::vector<Path> files = superseded_files(folder, entry);
  if (!files.empty()) {  // The process that renamed `.metadata` may have died before its sync.
    folder.fs.sync_directory(folder.path / entry.name);
  }
  for (const Path& file : files) {
    folder.fs.remove(file);
  }
}

}  // namespace waypost
