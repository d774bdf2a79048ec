// The paths in a folder of checkpoints. The bookkeeping lies under `.waypost`; see docs/format.md.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "io/file_system.hpp"

namespace waypost {

// Which folder a writer has locked. Its path may come to name another.
struct FolderIdentity {
  std::atomic<bool> locked = false;  // The rest means nothing unless this is set.
  FileInfo folder;
  FileInfo locks;
  std::string holder;  // What the writer put into the file `writer`.
};

struct Folder {
  FileSystem& fs;
  Path path;                                   // Absolute.
  std::shared_ptr<FolderIdentity> identity{};  // Null for those who are not its writer.

  bool is_locked_by_writer() const { return identity && identity->locked; }
  // Throws IoError if `path` no longer leads to the folder that the writer locked.
  void check_identity() const;
  [[noreturn]] void refuse_replaced(bool exists) const;

  Path state() const { return path / ".waypost"; }
  Path settings() const { return state() / "settings"; }
  Path journal() const { return state() / "journal"; }
  Path locks() const { return state() / "locks"; }
  Path writer() const { return state() / "writer"; }
  Path pins() const { return state() / "pins"; }
  Path followers() const { return state() / "followers"; }
  Path groups() const { return state() / "groups"; }

  bool has_name(const std::string& name) const {
    return fs.stat(path / name, Links::Keep).has_value();
  }
  // Whether a writer has it open, or was killed while it had.
  bool has_writer() const { return fs.stat(writer(), Links::Keep).has_value(); }
  // Makes all that is listed durable. A writer may have renamed a checkpoint, and not yet synced.
  void sync_commits() const;
  // Empty if `directory` is missing.
  std::vector<std::string> list_if_present(const Path& directory) const {
    return fs.stat(directory, Links::Resolve) ? fs.list(directory) : std::vector<std::string>();
  }
};

// Throws IoError if `path` is no folder.
Folder existing_folder(FileSystem& fs, const Path& path);

// The manifest inside a checkpoint that is a folder.
inline constexpr const char* kManifestName = ".waypost-record";

}  // namespace waypost
