// One checkpoint as it was found in a folder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/folder.hpp"
#include "catalog/record.hpp"
#include "io/source.hpp"
#include "waypost/files.hpp"

namespace waypost {

// Each is published by one rename.
enum class Shape : std::uint8_t {
  File,       // The record lies inside it; or, if it was taken in, in the journal.
  Directory,  // Members and a manifest in a folder of their own.
  Group,      // Members side by side with other files, and a manifest under `.waypost`.
};

enum class Standing : std::uint8_t {
  Current,    // Only these are ranked and retired.
  Abandoned,  // Left behind by a rewind.
  Damaged,
  Copy,  // Renamed, or from another run.
};

struct Entry {
  std::string name;
  Shape shape = Shape::File;
  Record record;  // With commit 0 if it is unreadable and the journal does not know it either.
  FileInfo info;  // Of the file or manifest, to notice a change.
  std::uint64_t size = 0;
  std::string problem;  // Empty unless it is known to be damaged.
  Standing standing = Standing::Current;
  bool pinned = false;
  bool verified = false;  // This process wrote it, or has checked every byte.

  bool is_sound() const { return standing == Standing::Current || standing == Standing::Abandoned; }
};

// The file or manifest whose rename published it.
Path anchor_path(const Folder& folder, const std::string& name, Shape shape);
Path member_path(const Folder& folder, const Entry& entry, const Member& member);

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
