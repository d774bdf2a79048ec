// One checkpoint as it was found in a folder.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "catalog/folder.hpp"
#include "catalog/state/record.hpp"
#include "io/source.hpp"
#include "waypost/files.hpp"

namespace waypost {

// Each is published by one rename.
enum class Shape : std::uint8_t {
  File,       // The record lies inside it; or, if it was taken in, in the journal.
  Directory,  // Members and a manifest in a folder of their own.
  Group,      // Members side by side with other files, and a manifest under `.waypost`.
};

enum class EntryStatus : std::uint8_t {
  Current,    // Only these are ranked and retired.
  Abandoned,  // Left behind by a rewind.
  Damaged,
  Copy,  // Renamed, or from another run.
};

// What this process knows of a checkpoint's bytes. A rescan keeps it while the files are unchanged.
// Only a Sound checkpoint may be the reason to retire another.
class Integrity {
 public:
  static Integrity sound() { return {State::Sound, {}}; }
  static Integrity damaged(std::string reason) { return {State::Damaged, std::move(reason)}; }
  static Integrity from(const Report& report) {
    return report.ok() ? sound() : damaged(report.problems.front());
  }
  Integrity() = default;  // Unchecked.

  bool is_sound() const { return state_ == State::Sound; }
  bool is_damaged() const { return state_ == State::Damaged; }
  // Empty unless it is damaged.
  const std::string& reason() const { return reason_; }

 private:
  enum class State : std::uint8_t { Unchecked, Sound, Damaged };

  Integrity(State state, std::string reason) : state_(state), reason_(std::move(reason)) {}

  State state_ = State::Unchecked;
  std::string reason_;
};

struct Entry {
  std::string name;
  Shape shape = Shape::File;
  Record record;  // With commit 0 if it is unreadable and the journal does not know it either.
  FileInfo info;  // Of the file or manifest, to notice a change.
  std::uint64_t size = 0;
  Integrity integrity{};
  std::vector<FileInfo> member_infos{};  // Likewise. A missing member has an empty one.
  std::uint64_t findings_seen = 0;       // The journal's findings up to this one are no news.
  EntryStatus status = EntryStatus::Current;
  bool pinned = false;
  // What the keep rules make of it may depend on bookkeeping that is damaged.
  bool in_doubt = false;

  // Whether it was committed in this run, under the name that it has, even if it is damaged.
  bool is_own() const { return record.commit > 0 && status != EntryStatus::Copy; }
  // When any of its files was last written.
  std::int64_t modified_ns() const;
  bool is_usable() const {
    return status == EntryStatus::Current || status == EntryStatus::Abandoned;
  }
};

using Entries = std::span<const Entry* const>;

// The file or manifest whose rename published it.
Path anchor_path(const Folder& folder, const std::string& name, Shape shape);
Path member_path(const Folder& folder, const Entry& entry, const Member& member);

// What `Entry::member_infos` would be now.
std::vector<FileInfo> stat_members(const Folder& folder, const Entry& entry);

// The entry of a checkpoint that this process has just committed. A file that cannot be looked at
// is no error, since the commit stands; it only makes the next scan look again.
Entry committed_entry(const Folder& folder, Record record, Shape shape, Integrity integrity);

// Reads the record of a name, and makes the checks that cost nothing more. Nothing if no catalog
// made it.
std::optional<Entry> read_entry(const Folder& folder, const std::string& name, Shape shape,
                                const FileInfo& info);

// The record inside a file, if it has one that is sound.
std::optional<Record> embedded_record(const Source& source);

// The same for a file, or for a folder with a manifest.
std::optional<Record> record_at(FileSystem& fs, const Path& path);

// The size and checksum by which a manifest knows a file.
Member describe_member(FileSystem& fs, const Path& path, std::string name);

// The same for a file that is taken in. Reads only its end, which in a zip lists every checksum.
Member describe_old_file(FileSystem& fs, const Path& path, std::string name);
// Whether that is the file which the member describes. Reads all of it only if it must.
bool is_member(FileSystem& fs, const Path& path, const Member& member);

// What is wrong with the manifest in a checkpoint's own folder, or which member is not the one that
// it describes. Reads only the end of a sealed member.
std::optional<std::string> manifest_problem(FileSystem& fs, const Path& path);

// Reads every byte of every member.
Report verify_entry(const Folder& folder, const Entry& entry);

Checkpoint to_checkpoint(const Path& path, const Record& record, std::uint64_t size, bool pinned);
inline Checkpoint to_checkpoint(const Folder& folder, const Entry& entry) {
  return to_checkpoint(folder.path / entry.name, entry.record, entry.size, entry.pinned);
}

}  // namespace waypost
