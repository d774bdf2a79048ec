#include "catalog/folder.hpp"

#include <cerrno>

#include "io/durable.hpp"

namespace waypost {

void Folder::check_identity() const {
  if (!is_locked_by_writer()) {
    return;
  }
  const auto folder = fs.stat(path, Links::Resolve);
  if (!folder || !folder->is_same_file(identity->folder)) {
    refuse_replaced(folder.has_value());
  }
  // A folder that was emptied is the same, but whoever opens it next makes a new lock file. So does
  // anyone who finds that file deleted, but only a writer also stores settings and names itself.
  const auto has_other_writer = [&] {
    const bool was_named = identity->is_named;
    const std::string name = read(writer()).value_or("");
    return (was_named ? name != identity->holder : !identity->holder.starts_with(name)) &&
           stat(settings());
  };
  const auto lock_file = stat(locks());
  if (lock_file && !lock_file->is_same_file(identity->locks) && has_other_writer()) {
    refuse_replaced(true);
  }
  if (identity->is_replaced || (!identity->claim.empty() && !stat(identity->claim) &&
                                has_other_writer() && identity->locked)) {
    throw IoError(ESTALE, path,
                  "another job has opened this run, since this one showed no sign of life for a "
                  "while. Nothing more is changed there; stop this job, or save to another folder");
  }
}

void Folder::refuse_replaced(bool exists) const {
  throw IoError(exists ? ESTALE : ENOENT, path,
                "the run's folder was moved, deleted or replaced since it was opened, so nothing "
                "is changed there; open the run again at the path that it has now");
}

const Mount& Folder::mount() const {
  std::call_once(known_mount->once, [&] { known_mount->mount = fs.mount(path); });
  return known_mount->mount;
}

void Folder::revalidate(const Path& file) const {
  if (mount().is_shared) {
    fs.revalidate(file);
  }
}

std::optional<FileInfo> Folder::stat(const Path& file, Links links) const {
  revalidate(file);
  return fs.stat(file, links);
}

std::optional<std::string> Folder::read(const Path& file) const {
  revalidate(file);
  return read_file(fs, file);
}

std::vector<std::string> Folder::list_if_present(const Path& directory) const {
  return stat(directory) ? fs.list(directory) : std::vector<std::string>();
}

bool Folder::refresh_listings() const {
  bool refreshed = true;
  if (mount().caches_listings) {
    for (const Path& each : {path, groups(), pins(), additions(), followers()}) {
      refreshed = fs.touch(each) && refreshed;
    }
  }
  return refreshed;
}

void Folder::make_state_folder(const Path& directory) const {
  const bool is_new = !stat(directory);
  make_directories(fs, directory);
  if (is_new) {
    revalidate(state());
    fs.inherit_permissions(directory);
  }
}

void Folder::sync_commits() const {
  fs.sync_directory(path);
  if (stat(groups())) {
    fs.sync_directory(groups());
  }
}

bool means_read_only(const IoError& error) {
  return error.code() == EROFS || error.code() == EACCES;
}

Folder existing_folder(FileSystem& fs, const Path& path) {
  Folder folder{fs, absolute_path(path)};
  const auto info = folder.stat(folder.path);
  if (!info || info->type != FileType::Directory) {
    throw IoError(info ? ENOTDIR : ENOENT, path, "expected the folder of a run");
  }
  return folder;
}

}  // namespace waypost
