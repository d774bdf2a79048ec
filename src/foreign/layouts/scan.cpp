#include "foreign/layouts/scan.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <set>

#include "foreign/describing.hpp"
#include "format/dcp/metadata.hpp"
#include "format/detect.hpp"
#include "format/json.hpp"
#include "format/safetensors/layout.hpp"
#include "io/threads.hpp"

namespace waypost::layouts {
namespace {

bool is_checkpoint(FileSystem& fs, const Path& path) {
  const auto info = fs.stat(path, Links::Resolve);
  // When one of these is cut off, nothing else tells it from a torch file.
  const bool other_zip = path.extension() == ".zip" || path.extension() == ".npz";
  return info && info->type == FileType::Regular && !other_zip &&
         (has_checkpoint_name(path) || is_checkpoint_file(fs, path));
}

// Empty for a broken index, whose fault shows when it is opened.
std::vector<std::string> shards_of(const Folder& folder, const std::string& index) {
  std::set<std::string> shards;
  try {
    const auto source = open_source(folder.fs, folder.path / index);
    const Value json = parse_json(source->read_string(0, kMaxSafetensorsHeaderBytes), index);
    for (const auto& entry : json.at("weight_map").as<Dict>().entries) {
      const Path shard = (Path(index).parent_path() / entry.second.as_string()).lexically_normal();
      if (shard.is_absolute() || shard.empty() || *shard.begin() == ".." || shard == index) {
        return {};
      }
      shards.insert(shard.native());
    }
  } catch (const Error&) {
    return {};
  }
  return {shards.begin(), shards.end()};
}

std::optional<FileInfo> stat_target(FileSystem& fs, const Path& link) {
  try {
    return fs.stat(link, Links::Resolve);
  } catch (const IoError& error) {
    if (error.code() != ELOOP && error.code() != EACCES) {
      throw;
    }
    return std::nullopt;
  }
}

}  // namespace

bool has_checkpoint_name(const Path& path) {
  constexpr std::array kEndings = {".pt",
                                   ".pth",
                                   ".pth.tar",
                                   ".ckpt",
                                   ".checkpoint",
                                   ".safetensors",
                                   "_model.bin",
                                   ".safetensors.index.json",
                                   ".bin.index.json"};
  return std::any_of(kEndings.begin(), kEndings.end(),
                     [&](const char* ending) { return path.native().ends_with(ending); });
}

Scan scan_folder(const Folder& folder, const std::string& below) {
  Scan scan{folder};
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::string> by_inode;
  const auto add = [&](const std::string& name, const FileInfo& info) {
    if (info.type != FileType::Directory) {
      scan.files.push_back(name);
    } else if (below.empty() && describe_orbax_checkpoint(folder.fs, folder.path / name)) {
      scan.foreign_folders.push_back(name);
    } else {
      scan.folders.push_back(name);
    }
    by_inode.emplace(std::pair(info.device, info.inode), name);
  };
  std::set<std::string> links;
  for (const std::string& leaf : folder.list_if_present(folder.path / below)) {
    poll_interrupt();
    const std::string name = (Path(below) / leaf).native();
    const auto info =
        leaf.starts_with('.') ? std::nullopt : folder.fs.stat(folder.path / name, Links::Keep);
    if (info && info->type == FileType::Symlink) {
      links.insert(name);
    } else if (info) {
      add(name, *info);
    }
  }
  for (const std::string& link : links) {
    const auto info = stat_target(folder.fs, folder.path / link);
    if (!info) {
      scan.dangling.push_back(link);
    } else if (const auto same = by_inode.find({info->device, info->inode});
               same != by_inode.end()) {
      scan.aliases.emplace(link, same->second);
    } else {
      add(link, *info);
    }
  }
  std::sort(scan.files.begin(), scan.files.end());
  std::sort(scan.folders.begin(), scan.folders.end());
  scan.checkpoints = checkpoint_files(folder, scan.files);
  return scan;
}

std::vector<std::string> dcp_files(const Folder& folder, const std::string& name) {
  std::vector<std::string> files;
  try {
    if (is_dcp_folder(folder.fs, folder.path / name)) {
      for (const std::string& leaf : folder.fs.list(folder.path / name)) {
        if (leaf == kDcpMetadataName || leaf.ends_with(".distcp")) {
          files.push_back((Path(name) / leaf).native());
        }
      }
    }
  } catch (const IoError&) {
    // It may be another user's, or have just been removed.
  }
  std::sort(files.begin(), files.end());
  return files;
}

std::vector<CheckpointFile> checkpoint_files(const Folder& folder,
                                             std::span<const std::string> names) {
  std::vector<CheckpointFile> files;
  std::set<std::string> shards;
  for (const std::string& name : names) {
    poll_interrupt();
    if (is_checkpoint(folder.fs, folder.path / name)) {
      files.push_back({name});
      if (name.ends_with(".json")) {
        files.back().shards = shards_of(folder, name);
        shards.insert(files.back().shards.begin(), files.back().shards.end());
      }
    }
  }
  std::erase_if(files, [&](const CheckpointFile& file) {
    return file.shards.empty() && shards.contains(file.name);
  });
  return files;
}

}  // namespace waypost::layouts
