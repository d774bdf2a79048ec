#include "catalog/entry.hpp"

#include <algorithm>

#include "catalog/state/codec.hpp"
#include "catalog/state/manifest.hpp"
#include "format/dcp/metadata.hpp"
#include "format/zip/reader.hpp"
#include "io/durable.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Empty for a file that was saved outside any catalog.
std::optional<std::string> record_text(const Source& source) {
  const auto first = walk_own_entries(source, 1);
  return first.empty() || first.front().name != kRecordEntry
             ? std::nullopt
             : read_own_entry(source, first.front());
}

// False if the file is not a catalog's.
bool read_file_entry(FileSystem& fs, const Path& path, Entry& entry) {
  const auto source = open_source(fs, path);
  const bool whole = ends_like_ours(*source);
  if (!whole && !starts_like_ours(*source)) {
    return false;
  }
  const auto text = record_text(*source);
  if (text && text->empty()) {
    return false;
  }
  entry.size = source->size();
  if (auto record = decode_record(text.value_or(""))) {
    entry.record = std::move(*record);
    if (!whole) {
      entry.integrity = Integrity::damaged("it is cut short, or its last record was altered");
    }
  } else {
    entry.integrity = Integrity::damaged(kUnreadableRecord);
  }
  return true;
}

void read_manifest_entry(const Folder& folder, const Path& manifest, Entry& entry) {
  auto record = read_manifest(folder.fs, manifest);
  if (!record) {
    entry.integrity = Integrity::damaged(kUnreadableRecord);
    return;
  }
  entry.record = std::move(*record);
  revalidate_members(folder, entry);
  entry.member_infos = stat_members(folder, entry);
  auto info = entry.member_infos.begin();
  for (const Member& member : entry.record.members) {
    entry.size += info->size;
    if (const bool missing = *info == FileInfo(); missing || info->size != member.size) {
      entry.integrity = Integrity::damaged(compose("its member {} {}", quote(member.name),
                                                   missing ? "is missing" : "has changed in size"));
    }
    ++info;
  }
}

}  // namespace

std::int64_t Entry::modified_ns() const {
  std::int64_t newest = info.modified_ns;
  for (const FileInfo& member : member_infos) {
    newest = std::max(newest, member.modified_ns);
  }
  return newest;
}

const Entry* newest_resumable(Entries oldest_first) {
  const auto found = std::find_if(
      oldest_first.rbegin(), oldest_first.rend(),
      [](const Entry* entry) { return !entry->record.has_diverged() && !entry->record.is_slim(); });
  return found == oldest_first.rend() ? nullptr : *found;
}

Path anchor_path(const Folder& folder, const std::string& name, Shape shape) {
  return shape == Shape::File        ? folder.path / name
         : shape == Shape::Directory ? folder.path / name / kManifestName
                                     : folder.groups() / name;
}

Path member_path(const Folder& folder, const Entry& entry, const Member& member) {
  const Path place = entry.shape == Shape::Directory ? folder.path / entry.name : folder.path;
  // A hidden name is used once, so only that it is still there can be out of date.
  const bool waiting = !member.scratch.empty() &&
                       folder.fs.stat(place / member.scratch, Links::Keep) &&
                       folder.stat(place / member.scratch, Links::Keep);
  return place / (waiting ? member.scratch : member.name);
}

std::vector<Path> superseded_files(const Folder& folder, const Entry& entry) {
  const auto& members = entry.record.members;
  std::vector<Path> files;
  if (entry.shape != Shape::Directory || !entry.is_usable() || members.empty() ||
      !dcp_generation_of(members.front().name)) {
    return files;
  }
  for (const std::string& name : folder.list_if_present(folder.path / entry.name)) {
    const auto has_name = [&](const Member& each) {
      return each.name == name || each.scratch == name;
    };
    if ((dcp_generation_of(name) || is_scratch_name(name, Scratch::Catalog)) &&
        std::ranges::none_of(members, has_name)) {
      files.push_back(folder.path / entry.name / name);
    }
  }
  return files;
}

void revalidate_members(const Folder& folder, const Entry& entry) {
  if (entry.shape != Shape::File && folder.mount().is_shared) {
    for (const Member& member : entry.record.members) {
      folder.revalidate(member_path(folder, entry, member));
    }
  }
}

std::vector<FileInfo> stat_members(const Folder& folder, const Entry& entry) {
  std::vector<FileInfo> infos;
  if (entry.shape != Shape::File) {
    for (const Member& member : entry.record.members) {
      infos.push_back(
          folder.fs.stat(member_path(folder, entry, member), Links::Resolve).value_or(FileInfo()));
    }
  }
  return infos;
}

Entry committed_entry(const Folder& folder, Record record, Shape shape, Integrity integrity) {
  Entry entry{record.name, shape, std::move(record), {}, 0, std::move(integrity)};
  try {
    entry.info =
        folder.fs.stat(anchor_path(folder, entry.name, shape), Links::Resolve).value_or(FileInfo());
    entry.member_infos = stat_members(folder, entry);
  } catch (const IoError&) {
    entry.member_infos.clear();
  }
  entry.size = entry.record.members.empty() ? entry.info.size : 0;
  for (const Member& member : entry.record.members) {
    entry.size += member.size;
  }
  entry.pinned = entry.record.pinned;
  return entry;
}

std::optional<Entry> read_entry(const Folder& folder, const std::string& name, Shape shape,
                                const FileInfo& info) {
  Entry entry;
  entry.name = name;
  entry.shape = shape;
  entry.info = info;
  const Path anchor = anchor_path(folder, name, shape);
  if (shape != Shape::File) {
    read_manifest_entry(folder, anchor, entry);
  } else if (!read_file_entry(folder.fs, anchor, entry)) {
    return std::nullopt;
  }
  return entry;
}

std::optional<Record> embedded_record(const Source& source) {
  return decode_record(record_text(source).value_or(""));
}

std::optional<Record> record_at(FileSystem& fs, const Path& path) {
  const auto info = fs.stat(path, Links::Resolve);
  if (info && info->type == FileType::Directory) {
    return read_manifest(fs, path / kManifestName);
  }
  const bool file = info && info->type == FileType::Regular;
  return file ? embedded_record(*open_source(fs, path)) : std::nullopt;
}

Checkpoint to_checkpoint(const Path& path, const Record& record, std::uint64_t size, bool pinned) {
  const std::chrono::system_clock::time_point time{std::chrono::microseconds(record.time_us)};
  return {path,          record.step,           record.metrics,  time, size, pinned,
          record.commit, record.has_diverged(), record.is_slim()};
}

}  // namespace waypost
