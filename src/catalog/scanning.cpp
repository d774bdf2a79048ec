#include "catalog/scanning.hpp"

#include <algorithm>
#include <cerrno>
#include <unordered_set>

#include "catalog/naming.hpp"
#include "catalog/retention/rules.hpp"
#include "catalog/state/manifest.hpp"
#include "format/dcp/metadata.hpp"
#include "format/reader.hpp"
#include "io/threads.hpp"

namespace waypost {
namespace {

constexpr const char* kRecordGone = "its record is gone";

// What opening the file shows, without reading its tensors.
Report try_opening(FileSystem& fs, const Path& path) {
  try {
    const Reader reader(fs, path, Check::WhatIsRead);
  } catch (const DamagedFile& damage) {
    return damage.report();
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    // This version of Waypost cannot read it, which is no damage.
  }
  return {};
}

class Scanner {
 public:
  Scanner(const Folder& folder, const Settings& settings, const Journal& journal,
          std::span<const Entry> earlier)
      : folder_(folder), settings_(settings), journal_(journal) {
    for (const Entry& entry : earlier) {
      known_.emplace(entry.name, &entry);
    }
    try {
      naming_.emplace(settings.filename.empty() ? kDefaultFilename : settings.filename);
    } catch (const UsageError&) {
      // Then no file is told by its name.
    }
  }

  // Groups come first, since their members are not scanned by themselves.
  FolderContents run() && {
    for (const std::string& name : folder_.list_if_present(folder_.groups())) {
      scan(name, Shape::Group);
      // Until recovery removes them, a retired group's files must not pass for another program's.
      if (const Path manifest = folder_.groups() / name; is_retired_manifest(folder_, manifest)) {
        claim(members_in(folder_.fs, manifest));
      }
    }
    for (const Entry& group : found_.entries) {
      claim(group.record.members);
    }
    const std::vector<std::string> names = folder_.fs.list(folder_.path);
    for (const std::string& name : names) {
      if (const Record* group = claimed_.contains(name) ? nullptr : group_without_manifest(name)) {
        found_.entries.push_back(committed_entry(folder_, *group, Shape::Group, {}));
        found_.entries.back().lacks_manifest = true;
        claim(group->members);
      }
    }
    for (const std::string& name : names) {
      if (!claimed_.contains(name) && name != settings_.best_link &&
          name != settings_.latest_link) {
        scan(name, Shape::File);
      }
    }
    std::ranges::sort(found_.foreign);
    std::ranges::sort(found_.entries, {},
                      [](const Entry& entry) { return std::tie(entry.record.commit, entry.name); });
    return std::move(found_);
  }

 private:
  void claim(const std::vector<Member>& members) {
    for (const Member& member : members) {
      claimed_.insert(member.name.substr(0, member.name.find('/')));
    }
  }

  // A committed file changes only by being made slim. So the server is asked only about a name that
  // is new here, or that may have been given to another file since the last scan.
  std::optional<FileInfo> look(const std::string& name, const Path& path, Links links) const {
    if (!folder_.mount().is_shared) {
      return folder_.fs.stat(path, links);
    }
    const auto known = known_.find(name);
    const Event* saved = journal_.last_save_as(name);
    const bool is_same = known != known_.end() && saved != nullptr &&
                         saved->record.commit == known->second->record.commit &&
                         !known->second->integrity.is_damaged() && !makes_slim(settings_.rules);
    const auto cached = is_same ? folder_.fs.stat(path, links) : std::nullopt;
    return cached ? cached : folder_.stat(path, links);
  }

  void scan(const std::string& name, Shape shape) {
    poll_interrupt();
    if (name.starts_with('.')) {
      return;
    }
    try {
      const Path anchor = anchor_path(folder_, name, shape);
      auto info = look(name, anchor, Links::Keep);
      if (info && info->type == FileType::Symlink) {
        if (const Path target = folder_.fs.read_link(anchor); !target.has_parent_path()) {
          if (is_earlier_link(name, target)) {
            found_.earlier_links.push_back(name);
          }
          return;
        }
        // A checkpoint that was moved to another disk, and linked back, is still this run's.
        const FileInfo link = *info;
        info = folder_.fs.stat(anchor, Links::Resolve);
        if (!info && is_likely_ours(name)) {
          found_.entries.push_back(with_what_is_known(
              {name, shape, {}, link, 0, Integrity::damaged("its link leads nowhere")}));
        }
      }
      if (info && info->type == FileType::Directory && shape == Shape::File) {
        shape = Shape::Directory;
        info = look(name, anchor_path(folder_, name, shape), Links::Resolve);
        const Event* saved = info ? nullptr : journal_.last_save_as(name);
        if (saved != nullptr && is_dcp_folder(folder_.fs, anchor)) {
          found_.entries.push_back(
              with_what_is_known({name, shape, {}, {}, 0, Integrity::damaged(kRecordGone)}));
          return;
        }
      }
      const auto same = known_.find(name);
      std::optional<Entry> entry;
      if (same != known_.end() && same->second->info == info &&
          same->second->member_infos == stat_members(folder_, *same->second)) {
        entry = *same->second;
      } else if (info && info->type == FileType::Regular) {
        entry = identify(name, shape, *info);
      }
      if (entry) {
        found_.entries.push_back(std::move(*entry));
      } else if (info || shape == Shape::Directory) {
        found_.foreign.push_back(name);
      }
    } catch (const IoError& error) {
      // NFS answers ESTALE for an open file that another machine has removed.
      if (error.code() == ENOENT || (error.code() == ESTALE && is_gone(name, shape))) {
        return;  // It was retired meanwhile.
      }
      // Passing over a checkpoint that cannot be read would look like a run without it.
      if (is_likely_ours(name) || (error.code() != EACCES && error.code() != ELOOP)) {
        throw;
      }
      found_.foreign.push_back(name);
    }
  }

  bool is_gone(const std::string& name, Shape shape) const {
    return !folder_.stat(anchor_path(folder_, name, shape), Links::Keep);
  }

  std::optional<Entry> identify(const std::string& name, Shape shape, const FileInfo& info) const {
    auto entry = read_entry(folder_, name, shape, info);
    if (entry && shape == Shape::Directory && entry->integrity.is_damaged()) {
      entry = read_entry(folder_, name, shape, info);  // It may just have been made slim.
    }
    if (entry && entry->record.commit > 0) {
      return entry;
    }
    if (entry) {
      return with_what_is_known(std::move(*entry));
    }
    if (const Event* saved = journal_.last_save_as(name);
        saved != nullptr && saved->record.members.size() == 1) {
      const Member& member = saved->record.members.front();
      if (member.imported && is_member(folder_.fs, folder_.path / name, member)) {
        return Entry{name, shape, saved->record, info, info.size, {}};
      }
    }
    // The file has no record, but a checkpoint that was emptied or zeroed still has its name.
    const Report opened =
        is_likely_ours(name) ? try_opening(folder_.fs, folder_.path / name) : Report();
    if (opened.ok() || (opened.foreign && journal_.last_save_as(name) == nullptr)) {
      return std::nullopt;
    }
    return with_what_is_known({name,
                               shape,
                               {},
                               info,
                               info.size,
                               opened.foreign ? Integrity::from(as_own_checkpoint(opened))
                                              : Integrity::damaged(kRecordGone)});
  }

  // The files of such a group would otherwise pass for another program's, which sort as the newest.
  const Record* group_without_manifest(const std::string& file) const {
    const Event* saved = journal_.last_save_with(file);
    if (saved == nullptr ||
        std::ranges::count(found_.entries, saved->record.name, &Entry::name) > 0) {
      return nullptr;
    }
    const auto member = std::ranges::find(saved->record.members, file, &Member::name);
    const Path path = folder_.path / file;
    try {
      const bool there = member != saved->record.members.end() && folder_.stat(path) &&
                         is_member(folder_.fs, path, *member);
      return there ? &saved->record : nullptr;
    } catch (const IoError&) {
      if (folder_.stat(path)) {
        throw;
      }
      return nullptr;  // It was retired meanwhile.
    }
  }

  bool is_likely_ours(const std::string& name) const {
    return journal_.last_save_as(name) != nullptr || (naming_ && naming_->match(name));
  }

  bool is_earlier_link(const std::string& name, const Path& target) const {
    const std::string stem = Path(name).stem();
    const std::string extension = Path(name).extension();
    const auto had_that_extension = [&](const auto& save) {
      const Record& record = save.second.record;
      return Path(record.name).extension() == extension ||
             (extension.empty() && !record.members.empty());
    };
    return (stem == "best" || stem == "latest") && settings_.convention.layout.empty() &&
           journal_.last_save_as(target) != nullptr &&
           std::ranges::any_of(journal_.saves(), had_that_extension);
  }

  Entry with_what_is_known(Entry unreadable) const {
    if (const Event* saved = journal_.last_save_as(unreadable.name)) {
      unreadable.record = saved->record;
    } else if (const auto step = naming_ ? naming_->match(unreadable.name) : std::nullopt) {
      unreadable.record.name = unreadable.name;
      unreadable.record.step = *step;
    }
    return unreadable;
  }

  const Folder& folder_;
  const Settings& settings_;
  const Journal& journal_;
  std::unordered_map<std::string_view, const Entry*> known_;
  std::optional<Naming> naming_;
  std::unordered_set<std::string> claimed_;
  FolderContents found_;
};

}  // namespace

FolderContents scan_contents(const Folder& folder, const Settings& settings, const Journal& journal,
                             std::span<const Entry> earlier) {
  return Scanner(folder, settings, journal, earlier).run();
}

}  // namespace waypost
