#include "catalog/state/pins.hpp"

#include <charconv>

namespace waypost {
namespace {

Path marker(const Folder& folder, std::uint64_t commit, bool pinned) {
  return folder.pins() / (std::to_string(commit) + (pinned ? ".pinned" : ".unpinned"));
}

}  // namespace

std::map<std::uint64_t, bool> read_pins(const Folder& folder) {
  std::map<std::uint64_t, bool> pins;
  for (const std::string& name : folder.list_if_present(folder.pins())) {
    std::uint64_t commit = 0;
    std::from_chars(name.data(), name.data() + name.size(), commit);
    if (name.ends_with(".pinned")) {
      pins[commit] = true;  // Wins if a crash left both.
    } else if (name.ends_with(".unpinned")) {
      pins.emplace(commit, false);
    }
  }
  return pins;
}

void write_pin(const MetadataLock& lock, std::uint64_t commit, bool pinned) {
  const Folder& folder = lock.folder();
  folder.sync_commits();
  folder.make_state_folder(folder.pins());
  folder.revalidate(marker(folder, commit, pinned));
  folder.fs.open(marker(folder, commit, pinned), OpenMode::Update);
  folder.revalidate(marker(folder, commit, !pinned));
  folder.fs.remove(marker(folder, commit, !pinned));
  folder.fs.sync_directory(folder.pins());
  lock.confirm();
}

}  // namespace waypost
