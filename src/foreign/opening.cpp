#include "foreign/opening.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <vector>

#include "catalog/entry.hpp"
#include "catalog/state/manifest.hpp"
#include "foreign/describing.hpp"
#include "foreign/layouts/accelerate.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "foreign/layouts/trainer_state.hpp"
#include "format/dcp/metadata.hpp"
#include "io/durable.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// A member up to this size is compared at once, so that even a look at the keys notices a swap.
constexpr std::uint64_t kSmallMemberBytes = 1U << 20U;

struct TreePart {
  std::string key;  // Empty if the part is the whole tree.
  Path file;
  std::vector<std::string> shards{};
};

// The files of one checkpoint. Their names are relative to `folder`.
struct MemberFiles {
  Folder folder;
  std::vector<Member> manifest{};  // Empty if the checkpoint has none.
  std::vector<TreePart> parts{};
};

std::vector<Member> listed_members(FileSystem& fs, const Path& manifest) {
  auto record = read_manifest(fs, manifest);
  if (!record) {
    throw DamagedError("its record is unreadable");
  }
  return std::move(record->members);
}

void require_sound(const layouts::Found& found) {
  if (found.has_fault() && !found.unreadable) {  // Opening the file names any other obstacle.
    throw DamagedError(found.problem);
  }
}

// The output folder has a state too after `Trainer.save_state`, and is no checkpoint.
bool is_trainer_checkpoint(FileSystem& fs, const Path& path) {
  const auto is_numbered = [](const std::string& name) {
    return layouts::trainer_step(name).has_value();
  };
  return is_numbered(absolute_path(path).filename()) ||
         fs.stat(path / kManifestName, Links::Resolve) ||
         (fs.stat(path / layouts::kTrainerStateName, Links::Resolve) &&
          std::ranges::none_of(fs.list(path), is_numbered));
}

// Only running code could rebuild a Trainer's arguments, or the sampler that Accelerate saves.
bool needs_code(const std::string& file) {
  return file == "training_args.bin" || layouts::between(file, "sampler", ".bin");
}

std::vector<TreePart> trainer_parts(const Folder& folder, const std::vector<std::string>& names) {
  constexpr std::array kWeights = {"model", "pytorch_model", "adapter_model", "pytorch_model_fsdp",
                                   "pytorch_model_fsdp_0"};
  std::vector<TreePart> parts;
  const auto find = [&](const std::string& key) {
    return std::ranges::find(parts, key, &TreePart::key);
  };
  for (const auto& [name, shards] : layouts::checkpoint_files(folder, names)) {
    const Path file = name;
    if (file.extension() == ".distcp") {
      if (const Path dcp = file.parent_path(); find(dcp) == parts.end()) {
        parts.push_back({dcp, dcp, layouts::dcp_files(folder, dcp)});
      }
    } else if (!needs_code(name)) {
      Path key = layouts::between(name, "", ".index.json").value_or(name);
      key.replace_extension();
      parts.push_back({find(key) == parts.end() ? key : file, file, shards});
    }
  }
  for (const char* key : kWeights) {
    if (const auto weights = find(key); weights != parts.end()) {
      weights->key = "model";
      std::rotate(parts.begin(), weights, weights + 1);
      break;
    }
  }
  if (has_type(folder.fs, folder.path / layouts::kTrainerStateName, FileType::Regular)) {
    parts.push_back({"trainer_state", layouts::kTrainerStateName});
  }
  return parts;
}

// `examine` finds the files where there is no manifest.
MemberFiles folder_files(const Folder& folder, Check check,
                         layouts::Found (*examine)(const Folder&)) {
  MemberFiles files{folder};
  std::vector<std::string> names;
  const Path manifest = folder.path / kManifestName;
  if (check != Check::Nothing && folder.fs.stat(manifest, Links::Resolve)) {
    files.manifest = listed_members(folder.fs, manifest);
    std::ranges::transform(files.manifest, std::back_inserter(names), &Member::name);
  } else {
    const layouts::Found found = examine(folder);
    if (check != Check::Nothing) {
      require_sound(found);
    }
    for (const Path file : found.files) {
      names.push_back(file.lexically_normal());
    }
  }
  files.parts = trainer_parts(folder, names);
  return files;
}

// "model_enc_e020.pth" holds the part "model_enc".
std::string group_key(const std::string& file) { return file.substr(0, file.rfind('_')); }

MemberFiles group_files(const Folder& folder, const std::string& name) {
  MemberFiles files{folder, listed_members(folder.fs, folder.groups() / name)};
  Entry group;
  group.shape = Shape::Group;
  for (Member& member : files.manifest) {
    std::string key = member.name == name ? "" : group_key(member.name);
    member.name = member_path(folder, group, member).filename();
    files.parts.push_back({std::move(key), member.name});
  }
  return files;
}

// Files that share a suffix, and that no manifest lists.
std::optional<MemberFiles> old_group_files(const Folder& folder, const std::string& suffix,
                                           Check check) {
  const auto has_suffix = [ending = "_" + suffix + ".pth"](const std::string& name) {
    return name.ends_with(ending);
  };
  if (!has_type(folder.fs, folder.path, FileType::Directory) ||
      std::ranges::none_of(folder.fs.list(folder.path), has_suffix)) {
    return std::nullopt;
  }
  for (const auto& found : layouts::survey_as(layouts::kMultiModel.name, folder).checkpoints) {
    if (found.id == suffix) {
      if (check != Check::Nothing) {
        require_sound(found);
      }
      MemberFiles files{folder};
      for (const std::string& name : found.files) {
        files.parts.push_back({group_key(name), name});
      }
      return files;
    }
  }
  return std::nullopt;
}

// The parts that the keys lead into. Empty if one leads nowhere, since the error lists all parts.
std::vector<TreePart> parts_under(std::vector<TreePart> parts, std::span<const std::string> keys) {
  const auto holds = [](const TreePart& part, const std::string& key) {
    return (key + ".").starts_with(part.key + ".");
  };
  std::erase_if(parts, [&](const TreePart& part) {
    return std::ranges::none_of(keys, [&](const auto& key) { return holds(part, key); });
  });
  const bool complete = std::ranges::all_of(keys, [&](const std::string& key) {
    return std::ranges::any_of(parts, [&](const auto& part) { return holds(part, key); });
  });
  return complete ? parts : std::vector<TreePart>();
}

Index index_part(const MemberFiles& files, const TreePart& part, bool check) {
  const Folder& folder = files.folder;
  const Path path = folder.path / part.file;
  if (!folder.fs.stat(path, Links::Resolve)) {
    fail<DamagedError>("its member {} is missing", quote_path(part.file));
  }
  try {
    Index index;
    if (part.file == layouts::kTrainerStateName) {
      index.root = layouts::parse_python_json(read_file(folder.fs, path).value_or(""));
      index.checksummed = true;  // It holds no tensor that could lack a checksum.
    } else {
      index = index_path(folder.fs, path, check);
    }
    for (Blob& blob : index.blobs) {
      blob.name = compose("{}:{}", part.file.native(), blob.name);
    }
    return index;
  } catch (const ForeignFormat& format) {
    const auto listed = std::ranges::find(files.manifest, part.file.native(), &Member::name);
    if (listed != files.manifest.end() && !is_member(folder.fs, path, *listed)) {
      fail<DamagedError>("another file has taken the place of its member {}: {}",
                         quote_path(part.file), format.what());
    }
    throw ForeignFormat(format.description(), compose("in {}, ", quote_path(part.file)));
  } catch (const DamagedError& error) {
    fail<DamagedError>("in {}, {}", quote_path(part.file), error.what());
  }
}

// Compares a member with the manifest, or leaves `index` a blob that does so when it is read.
void check_member(const Folder& folder, const Member& member, Index& index) {
  const Path path = folder.path / member.name;
  if (!has_type(folder.fs, path, FileType::Regular)) {
    fail<DamagedError>("its member {} is missing", quote(member.name));
  }
  Blob whole{member.name, open_source(folder.fs, path), 0, member.size, member.size};
  const bool later = member.size > kSmallMemberBytes && !member.has_trailer && !member.imported &&
                     member.name != layouts::kTrainerStateName;
  if (later ? whole.source->size() != member.size : !is_member(folder.fs, path, member)) {
    fail<DamagedError>("member {} does not match its checksum", quote(member.name));
  }
  if (later) {
    const std::string& hex = member.checksum;
    std::from_chars(hex.data(), hex.data() + hex.size(), whole.crc.emplace(), 16);
    whole.is_whole_file = true;
    index.blobs.push_back(std::move(whole));
  }
}

Index index_members(const MemberFiles& files, Check check, std::span<const std::string> keys) {
  const std::vector<TreePart> chosen = parts_under(files.parts, keys);
  Index whole;
  whole.root = Dict{};
  whole.format = Format::SeveralFiles;
  whole.checksummed = true;
  std::vector<std::string> used;
  for (const TreePart& part : chosen.empty() ? files.parts : chosen) {
    Index index = index_part(files, part, check != Check::Nothing);
    used.push_back(part.file);
    used.insert(used.end(), part.shards.begin(), part.shards.end());
    if (part.key.empty()) {
      whole = std::move(index);
      break;
    }
    whole.root.as<Dict>().set(part.key, index.root);
    whole.absorb(std::move(index));
  }
  // This comes last, so that a member which was replaced while it was opened cannot pass.
  for (const Member& member : files.manifest) {
    if (check != Check::Nothing && (chosen.empty() || std::ranges::count(used, member.name) > 0)) {
      check_member(files.folder, member, whole);
    }
  }
  // The checksum of a file that was imported covers only its end.
  whole.checksummed |= !files.manifest.empty() && !files.manifest.front().imported;
  return whole;
}

// A writer may replace the group, or give the members their names, between any two calls here.
Index index_group(const Folder& folder, const std::string& name, Check check,
                  std::span<const std::string> keys) {
  constexpr int kAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    try {
      return index_members(group_files(folder, name), check, keys);
    } catch (const Error&) {
      if (attempt == kAttempts) {
        throw;
      }
    }
  }
}

bool is_group(const Folder& folder, const std::string& name) {
  return has_type(folder.fs, folder.groups() / name, FileType::Regular);
}

// Whether a manifest lists the file `name` as its own group, or is too damaged to tell.
bool is_group_of_one(const Folder& folder, const std::string& name) {
  try {
    if (!is_group(folder, name)) {
      return false;
    }
    const auto record = read_manifest(folder.fs, folder.groups() / name);
    return !record || std::ranges::count(record->members, name, &Member::name) > 0;
  } catch (const IoError&) {
    return false;  // A user may be allowed to read the file and not the folder's records.
  }
}

// Describes `path` if it is a folder that only Orbax reads. A Trainer's checkpoint may hold one.
std::optional<std::string> as_foreign_folder(FileSystem& fs, const Path& path) {
  const bool is_other = has_type(fs, path, FileType::Directory) && !is_dcp_folder(fs, path) &&
                        !fs.stat(path / kManifestName, Links::Resolve) &&
                        !fs.stat(path / layouts::kTrainerStateName, Links::Resolve);
  return is_other ? describe_foreign_folder(fs, path) : std::nullopt;
}

}  // namespace

Reader open_checkpoint(FileSystem& fs, const Path& path, Check check,
                       std::span<const std::string> keys) {
  const Path whole = absolute_path(path);
  const Folder above{fs, whole.parent_path()};
  const std::string name = whole.filename();
  above.revalidate(whole);  // Another machine may have just made or replaced it.
  const auto info = fs.stat(path, Links::Resolve);
  const bool is_file = info && info->type == FileType::Regular;
  if (is_file) {
    Reader reader(file_source(fs.open(path, OpenMode::Read)), quote_path(path), check, &fs,
                  path.parent_path());
    if (check == Check::Nothing || !is_group_of_one(above, name)) {
      return reader;
    }
    if (reader.index()
            .checksummed) {  // Its own checksums find damage, so a difference is a rewrite.
      const auto members = members_in(fs, above.groups() / name);
      if (!members.empty() && !is_member(fs, path, members.front())) {
        warn(compose("{} is not the file that was saved under that name", quote_path(path)));
      }
      return reader;
    }
  }
  if (const auto description = as_foreign_folder(fs, path)) {
    throw IoError(EISDIR, path, ForeignFormat(*description).what());
  }
  try {
    return {quote_path(path), check, [&] {
              if (info && info->type == FileType::Directory && !is_dcp_folder(fs, path)) {
                const bool is_accelerates = layouts::is_listed_accelerate_checkpoint({fs, whole});
                if (is_accelerates || is_trainer_checkpoint(fs, path)) {
                  const auto examine = is_accelerates ? layouts::examine_accelerate_checkpoint
                                                      : layouts::examine_trainer_checkpoint;
                  return index_members(folder_files({fs, whole}, check, examine), check, keys);
                }
              }
              if (is_group(above, name)) {
                return index_group(above, name, check, keys);
              }
              const auto old = info ? std::nullopt : old_group_files(above, name, check);
              return old ? index_members(*old, check, keys)
                         : index_path(fs, path, check != Check::Nothing);
            }};
  } catch (const DamagedFile& damage) {
    if (!is_file) {
      throw;
    }
    throw DamagedFile(quote_path(path), damage.problem(),
                      compose(". Use another copy or, if you replaced the file yourself, delete {}",
                              quote_path(above.groups() / name)));
  }
}

Report verify_checkpoint(FileSystem& fs, const Path& path) {
  if (const auto description = as_foreign_folder(fs, path)) {
    return ForeignFile(quote_path(path), ForeignFormat(*description)).report();
  }
  return verify_opened([&] { return open_checkpoint(fs, path, Check::WholeFile); });
}

std::optional<Record> checkpoint_record(FileSystem& fs, const Path& path) {
  const Path whole = absolute_path(path);
  const Folder above{fs, whole.parent_path()};
  const bool grouped = fs.stat(path, Links::Resolve) ? is_group_of_one(above, whole.filename())
                                                     : is_group(above, whole.filename());
  return grouped ? read_manifest(fs, above.groups() / whole.filename()) : record_at(fs, path);
}

}  // namespace waypost
