// Gives each save its Lineage. Saves form a tree: a rewind goes on from an earlier checkpoint, and
// abandons those after it. They stay in the folder, but the keep rules no longer see them.
#pragma once

#include <functional>
#include <vector>

#include "catalog/inventory.hpp"

namespace waypost {

// For a writer that has no Position: the lineage of a save that follows the folder's checkpoints,
// and abandons those that `leaves_behind` picks.
Lineage lineage_after(const Inventory& inventory,
                      const std::function<bool(const Entry&)>& leaves_behind = {});

// Durably makes the run go on from that entry, until a save or another rewind says otherwise.
void rewind_to(const MetadataLock& lock, Inventory& inventory, const Entry& entry);

// Where a training loop stands in the run's history, and which saves may follow from there.
class Position {
 public:
  // Before any resume: at step 0, after the folder's newest checkpoint.
  explicit Position(const Inventory& inventory);

  std::int64_t step() const { return step_; }
  bool abandons(std::uint64_t commit) const { return lineage_.abandons(commit); }
  const Lineage& lineage() const { return lineage_; }

  // Throws UsageError if a save of `step` would go back with no resume before it.
  void check(std::int64_t step) const;
  Lineage lineage_for(std::int64_t step, std::uint64_t last_commit) const;

  // After a rewind, which a save would undo.
  void await_resume() { awaits_resume_ = true; }
  void saved(const Record& record);
  // `entry` is null for a file from outside the run, which leaves all of the run behind.
  void resumed(const Inventory& inventory, const Entry* entry, std::int64_t step,
               std::uint64_t last_commit);
  // Goes where another rank has resumed.
  void move_to(std::int64_t step, Lineage lineage);

 private:
  Path folder_;
  std::int64_t step_ = 0;
  std::int64_t floor_ = 0;
  bool awaits_resume_ = false;
  Lineage lineage_;
  // Since a resume, until the next save: the step and commit of each ancestor, oldest first.
  std::vector<std::pair<std::int64_t, std::uint64_t>> ancestors_;
};

}  // namespace waypost
