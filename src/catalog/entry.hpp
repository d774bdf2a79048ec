// One checkpoint as it was found in a folder. A checkpoint of several files calls them its members,
// and lists them in a manifest. Its anchor is the file or manifest whose rename committed it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "catalog/integrity.hpp"
#include "io/source.hpp"

namespace waypost {

enum class Shape : std::uint8_t {
  File,       // The record lies inside it; or, if it was imported, in the journal.
  Directory,  // Members and a manifest in a folder of their own.
  Group,      // Members side by side with other files, and a manifest under `.waypost`.
};

enum class EntryStatus : std::uint8_t {
  Current,    // Only these are ranked and retired.
  Abandoned,  // Left behind by a rewind.
  Damaged,
  Copy,  // Renamed, from another run, or a group without its manifest.
};

struct Entry {
  std::string name;
  Shape shape = Shape::File;
  Record record;  // With commit 0 if it is unreadable and the journal does not know it either.
  FileInfo info;  // Of the anchor, to notice a change.
  std::uint64_t size = 0;
  Integrity integrity{};
  std::vector<FileInfo> member_infos{};  // Likewise. A missing member has an empty one.
  std::uint64_t findings_seen = 0;       // The journal's findings up to this one are no news.
  EntryStatus status = EntryStatus::Current;
  bool pinned = false;
  bool lacks_manifest =
      false;  // A group that only the journal knows, as one restored from a backup.
  // What the keep rules make of it may depend on bookkeeping that is damaged.
  bool in_doubt = false;
  std::optional<double> duration_s{};  // Of its save, if this process made that.

  // Whether it was committed in this run, under the name that it has, even if it is damaged.
  bool is_own() const { return record.commit > 0 && status != EntryStatus::Copy; }
  // When any of its files was last written.
  std::int64_t modified_ns() const;
  bool is_usable() const {
    return status == EntryStatus::Current || status == EntryStatus::Abandoned;
  }
};

using Entries = std::span<const Entry* const>;

// The last that is whole and has not diverged. Null if there is none.
const Entry* newest_resumable(Entries oldest_first);

Path anchor_path(const Folder& folder, const std::string& name, Shape shape);
Path member_path(const Folder& folder, const Entry& entry, const Member& member);

// Makes the next look at each member get past this machine's caches.
void revalidate_members(const Folder& folder, const Entry& entry);
// What `Entry::member_infos` would be now.
std::vector<FileInfo> stat_members(const Folder& folder, const Entry& entry);

// The entry of a checkpoint that this process has just committed. A file that cannot be looked at
// is no error, since the commit stands; it only makes the next scan look again.
Entry committed_entry(const Folder& folder, Record record, Shape shape, Integrity integrity);

// Reads the record of a name, and makes the checks that cost nothing more. Nothing if no catalog
// made it.
std::optional<Entry> read_entry(const Folder& folder, const std::string& name, Shape shape,
                                const FileInfo& info);

// The files that a rewrite of a distributed checkpoint has left in its folder, beside its members.
std::vector<Path> superseded_files(const Folder& folder, const Entry& entry);

// The record inside a file, if it has one that is sound.
std::optional<Record> embedded_record(const Source& source);

// The same for a file, or for a folder with a manifest.
std::optional<Record> record_at(FileSystem& fs, const Path& path);

Checkpoint to_checkpoint(const Path& path, const Record& record, std::uint64_t size, bool pinned);
inline Checkpoint to_checkpoint(const Folder& folder, const Entry& entry) {
  return to_checkpoint(folder.path / entry.name, entry.record, entry.size, entry.pinned);
}

}  // namespace waypost
