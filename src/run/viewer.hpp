// What stands behind a RunView.
#pragma once

#include <mutex>

#include "catalog/inventory.hpp"
#include "run/turn.hpp"

namespace waypost {

// Throws IoError if `path` is no folder.
Folder existing_folder(FileSystem& fs, const Path& path);

}  // namespace waypost

namespace waypost::detail {

class Viewer {
 public:
  explicit Viewer(Folder folder) : inventory_(std::move(folder)) {}

  const Folder& folder() const { return inventory_.folder(); }

  // Calls `look` with the folder as it is now.
  template <class Look>
  auto look(const Look& look) {
    const std::lock_guard turn(turn_);
    inventory_.rescan();
    return look(inventory_);
  }

 private:
  Turn turn_;
  Inventory inventory_;
};

}  // namespace waypost::detail
