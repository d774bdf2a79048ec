// What stands behind a RunView.
#pragma once

#include <mutex>
#include <vector>

#include "catalog/inventory.hpp"
#include "io/interruptible_mutex.hpp"
#include "waypost/run.hpp"

namespace waypost {

// The first sound checkpoint that `selector` means. Throws UsageError.
const Entry& choose_sound(const Inventory& inventory, const Selector& selector);

}  // namespace waypost

namespace waypost::detail {

struct Held {
  std::uint64_t commit = 0;
  std::unique_ptr<FileLock> lock;
};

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

  // These two are for inside `look`. To hold, take the short lock before looking.
  Hold hold(const Entry& entry, bool locks_work);
  bool holds(std::uint64_t commit) const;

 private:
  InterruptibleMutex turn_;
  Inventory inventory_;
  std::vector<std::weak_ptr<Held>> holds_;
  bool warned_of_locks_ = false;
};

}  // namespace waypost::detail
