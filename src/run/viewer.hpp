// What stands behind a RunView, its holds and its followers.
#pragma once

#include <mutex>
#include <vector>

#include "catalog/inventory.hpp"
#include "io/interruptible_mutex.hpp"
#include "run/foreign_view.hpp"
#include "value/messages.hpp"
#include "waypost/run.hpp"

namespace waypost::detail {

struct Held {
  std::uint64_t commit = 0;
  std::unique_ptr<FileLock> lock;
};

class Viewer {
 public:
  // Whether the checkpoints that other programs saved are seen too.
  enum class Sight : std::uint8_t { Own, All };

  explicit Viewer(Folder folder, Sight sight = Sight::Own);

  const Folder& folder() const { return inventory_.folder(); }

  // Calls `look` with the folder as it is now. Calls take turns.
  template <class Look>
  auto look(const Look& look) {
    const std::lock_guard lock(mutex_);
    inventory_.rescan();
    return look(inventory_);
  }

  // The same, but gives a member of the ForeignView where the folder needs one.
  template <class Result, class Look>
  Result look_or(Result ForeignView::*member, const Look& look_at_own) {
    return look([&](Inventory& inventory) -> Result {
      auto foreign = sight_ == Sight::All ? view_foreign(inventory) : std::nullopt;
      return foreign ? std::move((*foreign).*member) : look_at_own(inventory);
    });
  }
  // Throws UsageError if no save of Waypost's is to be expected.
  void check_followable() {
    if (sight_ == Sight::All && !folder().stat(folder().state())) {
      look(require_followable);
    }
  }

  // Calls `choose`, which finds a checkpoint or throws, and then `act` with the metadata lock and
  // what `choose` finds under it. So a folder that is no run gets no state of ours, and the slow
  // first scan takes no lock.
  template <class Choose, class Act>
  auto with_chosen(MetadataLock::Purpose purpose, const Choose& choose, const Act& act) {
    try {
      look([&](Inventory& inventory) {
        if (sight_ == Sight::All) {
          require_own_checkpoints(inventory);
        }
        choose(inventory);
      });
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

  const Sight sight_;
  InterruptibleMutex mutex_;
  Inventory inventory_;
  std::vector<std::weak_ptr<Held>> holds_;
  OnceWarner warn_once_;
};

}  // namespace waypost::detail
