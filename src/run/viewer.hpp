// What stands behind a RunView, its holds and its followers.
#pragma once

#include <mutex>
#include <vector>

#include "catalog/inventory.hpp"
#include "io/interruptible_mutex.hpp"
#include "value/messages.hpp"
#include "waypost/run.hpp"

namespace waypost::detail {

struct Held {
  std::uint64_t commit = 0;
  std::unique_ptr<FileLock> lock;
};

class Viewer {
 public:
  explicit Viewer(Folder folder);

  const Folder& folder() const { return inventory_.folder(); }

  // Calls `look` with the folder as it is now. Calls take turns.
  template <class Look>
  auto look(const Look& look) {
    const std::lock_guard lock(mutex_);
    inventory_.rescan();
    return look(inventory_);
  }

  // Calls `choose`, which finds a checkpoint or throws, and then `act` with the metadata lock and
  // what `choose` finds under it. So a folder that is no run gets no state of ours, and the slow
  // first scan takes no lock.
  template <class Choose, class Act>
  auto with_chosen(MetadataLock::Purpose purpose, const Choose& choose, const Act& act) {
    try {
      look(choose);
    } catch (const UsageError&) {
      // A listing from this machine's cache may lack the checkpoint. Under the lock, none does.
      if (!folder().mount().is_shared || !folder().stat(folder().state())) {
        throw;
      }
    }
    const MetadataLock lock(folder(), purpose);
    return look([&](Inventory& inventory) {
      warn_if_seen_late(lock);
      return act(lock, inventory, choose(inventory));
    });
  }

  // These four are for inside `look`.
  Hold hold(const MetadataLock& lock, Checkpoint checkpoint);
  bool holds(std::uint64_t commit) const;
  void warn_of_damaged_bookkeeping();
  void warn_of_diverged_best();

 private:
  void warn_if_seen_late(const MetadataLock& lock);

  InterruptibleMutex mutex_;
  Inventory inventory_;
  std::vector<std::weak_ptr<Held>> holds_;
  OnceWarner warn_once_;
};

}  // namespace waypost::detail
