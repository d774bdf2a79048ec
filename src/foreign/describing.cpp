#include "foreign/describing.hpp"

#include <algorithm>

#include "catalog/state/manifest.hpp"
#include "format/detect.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Orbax writes this beside the arrays of one tree.
bool is_orbax_tree(FileSystem& fs, const Path& path) {
  return has_type(fs, path / "_METADATA", FileType::Regular) ||
         has_type(fs, path / "manifest.ocdbt", FileType::Regular);
}

// A step has a folder for each item that was saved. Early releases of Orbax did not mark it.
bool is_orbax_step(FileSystem& fs, const Path& path) {
  return has_type(fs, path / "_CHECKPOINT_METADATA", FileType::Regular) ||
         is_orbax_tree(fs, path / "default");
}

}  // namespace

std::optional<std::string> describe_orbax_checkpoint(FileSystem& fs, const Path& path) {
  try {
    const bool is_tree = is_orbax_tree(fs, path);
    if ((!is_tree && !is_orbax_step(fs, path)) || fs.stat(path / kManifestName, Links::Keep)) {
      return std::nullopt;
    }
    if (absolute_path(path).filename().native().find(".orbax-checkpoint-tmp") !=
        std::string::npos) {
      return "an Orbax checkpoint whose save has not finished";
    }
    return is_tree
               ? "an Orbax checkpoint; read it with orbax.checkpoint.StandardCheckpointer().restore"
               : "a step of an Orbax run; read it with "
                 "orbax.checkpoint.CheckpointManager(folder_of_steps).restore(step)";
  } catch (const IoError&) {
    return std::nullopt;
  }
}

std::optional<std::string> describe_foreign_folder(FileSystem& fs, const Path& path) {
  if (auto description = describe_orbax_checkpoint(fs, path)) {
    return description;
  }
  try {
    std::vector<std::string> names = fs.list(path);
    std::ranges::sort(names);
    const auto is_readable = [&](const std::string& name) {
      return is_checkpoint_file(fs, path / name);
    };
    for (const std::string& name : names) {
      if (const auto inner = describe_orbax_checkpoint(fs, path / name)) {
        if (std::ranges::any_of(names, is_readable)) {
          return std::nullopt;
        }
        return compose("a folder of Orbax checkpoints, in which {} is {}", quote(name), *inner);
      }
    }
  } catch (const IoError&) {
    // The caller reports why it cannot use the folder.
  }
  return std::nullopt;
}

std::vector<ForeignItem> find_foreign(FileSystem& fs, const Path& folder,
                                      std::span<const std::string> names) {
  std::vector<ForeignItem> found;
  for (const std::string& name : names) {
    poll_interrupt();
    if (name.ends_with(".json") || name.ends_with(".jsonl")) {
      continue;
    }
    try {
      if (!has_type(fs, folder / name, FileType::Directory)) {
        detect_format(*open_source(fs, folder / name));
      } else if (auto description = describe_orbax_checkpoint(fs, folder / name)) {
        found.push_back({name, std::move(*description)});
      }
    } catch (const ForeignFormat& foreign) {
      found.push_back({name, foreign.description()});
    } catch (const Error&) {
      // It is some other file, or it cannot be read.
    }
  }
  return found;
}

}  // namespace waypost
