// The paths in a folder of checkpoints. The bookkeeping lies under `.waypost`; see docs/format.md.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "io/file_system.hpp"

namespace waypost {

// Which folder a writer has locked. Its path may come to name another.
struct FolderIdentity {
  std::atomic<bool> locked = false;  // The rest means nothing unless this is set.
  FileInfo folder;
  FileInfo locks;
  std::string holder;  // What the writer puts into the file `writer`.
  Path claim;
  std::atomic<bool> is_named = false;  // Whether `holder` was written, which a full disk puts off.
  std::atomic<bool> is_replaced =
      false;  // Whether another writer is known to have opened it since.
};

// A folder's mount is looked up once, for all copies of the Folder.
struct KnownMount {
  std::once_flag once;
  Mount mount;
};

struct Folder {
  FileSystem& fs;
  Path path;                                   // Absolute.
  std::shared_ptr<FolderIdentity> identity{};  // Null for those who are not its writer.
  std::shared_ptr<KnownMount> known_mount = std::make_shared<KnownMount>();

  bool is_locked_by_writer() const { return identity && identity->locked; }
  // Throws IoError if `path` no longer leads to the folder that the writer locked, or if another
  // writer has taken this one's place.
  void check_identity() const;
  [[noreturn]] void refuse_replaced(bool exists) const;

  Path state() const { return path / ".waypost"; }
  Path settings() const { return state() / "settings"; }
  Path journal() const { return state() / "journal"; }
  Path locks() const { return state() / "locks"; }
  Path writer() const { return state() / "writer"; }
  Path claims() const { return state() / "claims"; }
  Path additions() const { return state() / "additions"; }
  Path pins() const { return state() / "pins"; }
  Path followers() const { return state() / "followers"; }
  Path groups() const { return state() / "groups"; }

  const Mount& mount() const;

  // These five give what the server has now, whatever this machine has cached. Only a listing may
  // still be out of date, and it is not while the metadata lock is held.
  void revalidate(const Path& file) const;
  std::optional<FileInfo> stat(const Path& file, Links links = Links::Resolve) const;
  // Nothing if the file is missing.
  std::optional<std::string> read(const Path& file) const;
  // Empty if `directory` is missing.
  std::vector<std::string> list_if_present(const Path& directory) const;
  bool has_name(const std::string& name) const {
    return stat(path / name, Links::Keep).has_value();
  }

  // Makes the next listing of the folder, and of those in `.waypost`, current. False if it cannot.
  bool refresh_listings() const;
  // Durably creates one of the folders in `.waypost`, for every user who may write there.
  void make_state_folder(const Path& directory) const;

  // Whether a writer has it open, or was killed while it had.
  bool has_writer() const { return stat(writer(), Links::Keep).has_value(); }
  // Makes all that is listed durable. A writer may have renamed a checkpoint, and not yet synced.
  void sync_commits() const;
};

// Throws IoError if `path` is no folder.
Folder existing_folder(FileSystem& fs, const Path& path);

// Whether a call failed because this process may not write to the folder.
bool means_read_only(const IoError& error);

// The manifest inside a checkpoint that is a folder.
inline constexpr const char* kManifestName = ".waypost-record";

}  // namespace waypost
