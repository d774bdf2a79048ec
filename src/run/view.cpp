#include <algorithm>
#include <cerrno>

#include "catalog/locks.hpp"
#include "catalog/pins.hpp"
#include "io/durable.hpp"
#include "run/files.hpp"
#include "run/selection.hpp"
#include "run/viewer.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

std::optional<Checkpoint> describe(const Inventory& inventory, const Entry* entry) {
  return entry == nullptr ? std::nullopt : std::optional(to_checkpoint(inventory.folder(), *entry));
}

Checkpoint set_pinned(detail::Viewer& viewer, const Selector& selector, bool pinned) {
  const Folder& folder = viewer.folder();
  const auto choose = [&](const Inventory& inventory) {
    const auto entries = candidates(inventory, selector);
    const auto sound = std::find_if(entries.begin(), entries.end(), std::mem_fn(&Entry::is_sound));
    if (sound == entries.end()) {
      fail<UsageError>("the run {} has no such checkpoint that is sound", quote_path(folder.path));
    }
    return to_checkpoint(folder, **sound);
  };
  if (!folder.fs.stat(folder.state(), Follow::Yes)) {
    viewer.look(choose);  // A folder that is no run gets no state of ours.
    make_directories(folder.fs, folder.state());
  }
  const auto lock = take_short_lock(folder);
  Checkpoint checkpoint = viewer.look(choose);
  write_pin(folder, checkpoint.commit, pinned);
  checkpoint.pinned = pinned;
  return checkpoint;
}

}  // namespace

RunView::RunView(std::shared_ptr<detail::Viewer> viewer) : viewer_(std::move(viewer)) {}

const Path& RunView::path() const { return viewer_->folder().path; }

std::vector<Checkpoint> RunView::checkpoints() const {
  return viewer_->look([](const Inventory& inventory) {
    std::vector<Checkpoint> checkpoints;
    for (const Entry& entry : inventory.entries()) {
      if (entry.is_sound()) {
        checkpoints.push_back(to_checkpoint(inventory.folder(), entry));
      }
    }
    return checkpoints;
  });
}

std::vector<Checkpoint> RunView::history() const {
  return viewer_->look([](const Inventory& inventory) { return inventory.history(); });
}

std::optional<Checkpoint> RunView::latest() const {
  return viewer_->look(
      [](const Inventory& inventory) { return describe(inventory, inventory.latest()); });
}

std::optional<Checkpoint> RunView::best() const {
  return viewer_->look(
      [](const Inventory& inventory) { return describe(inventory, inventory.best()); });
}

std::optional<Checkpoint> RunView::worst() const {
  return viewer_->look([](const Inventory& inventory) {
    const auto ranked = inventory.ranked();
    return describe(inventory, ranked.empty() ? nullptr : ranked.back());
  });
}

Checkpoint RunView::pin(const Selector& checkpoint) const {
  return set_pinned(*viewer_, checkpoint, true);
}

Checkpoint RunView::unpin(const Selector& checkpoint) const {
  return set_pinned(*viewer_, checkpoint, false);
}

Folder existing_folder(FileSystem& fs, const Path& path) {
  Folder folder{fs, absolute_path(path)};
  const auto info = fs.stat(folder.path, Follow::Yes);
  if (!info || info->type != FileType::Directory) {
    throw IoError(info ? ENOTDIR : ENOENT, path, "expected the folder of a run");
  }
  return folder;
}

RunView open(const Path& path) {
  return RunView(std::make_shared<detail::Viewer>(existing_folder(real_file_system(), path)));
}

}  // namespace waypost
