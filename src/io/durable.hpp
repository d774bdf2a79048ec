// Changes to the disk that a crash cannot leave half done. All functions here throw IoError.
// A scratch file is written under a hidden name, and then renamed into place or removed.
#pragma once

#include <string_view>

#include "io/file_system.hpp"
#include "io/sink.hpp"

namespace waypost {

// Creates missing folders. Syncs each folder of the path into its parent, whoever made it, unless
// this process has done so before.
void make_directories(FileSystem& fs, const Path& path);

// Removes a file, or a folder with all that it holds. Follows no link.
void remove_tree(FileSystem& fs, const Path& path);

// The kind of a scratch file says who may remove it if it is left behind.
enum class Scratch : std::uint8_t {
  File,     // Anyone, once the process that made it is gone.
  Catalog,  // The next writer of the folder.
};

// Makes up a hidden name beside `target` that no other call, in any process, is given.
Path scratch_path(const Path& target, Scratch kind);
bool is_scratch_name(std::string_view name, Scratch kind);
// Whether the process that made a scratch file is known to be gone, or has left it for a day.
bool is_orphaned(FileSystem& fs, const Path& scratch);

// Removes a scratch file or folder on destruction, unless released. Ignores failures.
class ScratchGuard {
 public:
  ScratchGuard(FileSystem& fs, Path path) : fs_(fs), path_(std::move(path)) {}
  ScratchGuard(const ScratchGuard&) = delete;
  ScratchGuard& operator=(const ScratchGuard&) = delete;
  ~ScratchGuard();

  const Path& path() const { return path_; }
  void release() { released_ = true; }

 private:
  FileSystem& fs_;
  Path path_;
  bool released_ = false;
};

// Replaces `target` so that a crash leaves the old bytes or the new, never a mix.
// Durable on return. The new file gets the permissions of the old.
void replace_file(FileSystem& fs, const Path& target, const Producer& produce, Scratch kind,
                  Overwrite overwrite = Overwrite::Yes);

// Returns the contents of a small file, or nothing if the file is missing.
std::optional<std::string> read_file(FileSystem& fs, const Path& path);

}  // namespace waypost
