// Sorts the names in a folder into files, folders, links and checkpoint files.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "catalog/folder.hpp"

namespace waypost::layouts {

struct CheckpointFile {
  std::string name;
  std::vector<std::string> shards{};  // If it is an index, or a distributed checkpoint's folder.
};

// Names are sorted, and relative to `folder`. Hidden ones are left out.
struct Scan {
  Folder folder;
  std::vector<std::string> files{};
  std::vector<std::string> folders{};
  std::vector<std::string> foreign_folders{};  // No layout may claim these Orbax checkpoints.
  // Links to a name beside them. A link that leads elsewhere counts as what it leads to.
  std::map<std::string, std::string> aliases{};
  std::vector<std::string> dangling{};
  std::vector<CheckpointFile> checkpoints{};  // Among `files`.
};

// A file that is too damaged to tell by its contents may still have a checkpoint's name.
bool has_checkpoint_name(const Path& path);

// Looks at `folder`, or at its subfolder `below`, which is empty if it is gone. Throws IoError.
Scan scan_folder(const Folder& folder, const std::string& below = {});

// The files of `name`, if it is the folder of a distributed checkpoint.
std::vector<std::string> dcp_files(const Folder& folder, const std::string& name);

// Those of `names` that are checkpoints by their contents or their extension, with shards folded
// into their index.
std::vector<CheckpointFile> checkpoint_files(const Folder& folder,
                                             std::span<const std::string> names);

}  // namespace waypost::layouts
