// Names the files and folders that are in another program's format, which Waypost does not read.
// A description finishes the sentence "this is ...", and names the call that reads the thing.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/file_system.hpp"

namespace waypost {

struct ForeignItem {
  std::string name;
  std::string description;
};

// These return nothing for any other path, and for one that cannot be read.
std::optional<std::string> describe_orbax_checkpoint(FileSystem& fs, const Path& path);
// This also takes a folder that holds Orbax checkpoints, and no file that Waypost reads.
std::optional<std::string> describe_foreign_folder(FileSystem& fs, const Path& path);

// Returns those of `names` in `folder` that are foreign files or Orbax checkpoints. JSON files are
// left out, since most folders have some and nobody takes them for checkpoints.
std::vector<ForeignItem> find_foreign(FileSystem& fs, const Path& folder,
                                      std::span<const std::string> names);

}  // namespace waypost
