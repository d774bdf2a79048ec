// Carries out the keep rules in a folder: moves the links, checks survivors, and retires.
#pragma once

#include <functional>
#include <set>
#include <utility>

#include "catalog/inventory.hpp"
#include "catalog/retention/plan.hpp"

namespace waypost {

// What `Retirer::prune` did, or would do. Each list is oldest first.
struct Pruning {
  std::vector<Entry> removed;
  std::vector<Entry> held;                   // Would have gone, but for a hold or a follower.
  std::vector<Entry> failed;                 // Could not be removed; a warning said why.
  std::optional<std::string> absent_metric;  // Of a Best rule. Nothing is removed then.
};

// For one thread at a time.
class Retirer {
 public:
  explicit Retirer(Inventory& inventory) : inventory_(inventory) {}

  // For a writer that has just opened the folder. Deletes no checkpoint.
  void recover(bool alone);

  // The checkpoints that `recover` found begun and never committed. Each is given once.
  std::vector<std::string> take_unfinished() { return std::exchange(unfinished_, {}); }

  // For after a commit. Trouble here cannot undo the save, so it warns, and is tried again next
  // time.
  void tidy();

  // From now on `tidy` judges only these, whatever rules they were saved under.
  void confine(std::set<std::string> names) { scope_ = std::move(names); }
  // From now on `tidy` leaves this one, even if no rule wants it.
  void spare(std::string name) { spared_ = std::move(name); }
  // Whether a rule would want such a checkpoint if it were saved now.
  bool would_keep(const Metrics& metrics, std::int64_t step) const;

  // Retires these whatever the rules say, unless they are pinned or held. For the writer.
  void remove(const std::set<std::string>& names);

  // Retires what the rules do not keep, and with it what `tidy` leaves: checkpoints that are
  // abandoned, or were saved under other rules. Needs no writer's lock, and is safe beside a
  // writer. A dry run verifies the same survivors, and writes nothing. It keeps to the checkpoints
  // of the helper whose rules they are, and throws UsageError if it cannot tell.
  Pruning prune(bool dry_run);

  // Records late metrics durably, and moves the links. The caller holds the short lock.
  void report(std::uint64_t commit, const Metrics& metrics);

  // Records that every byte was checked.
  void record_integrity(const std::string& name, const Integrity& integrity);

  // Warns if it cannot, and returns false. The caller holds the short lock.
  bool move_links(std::span<const Entry* const> leaving = {});

 private:
  std::vector<const Entry*> candidates() const;
  // Null once the retiring is done; otherwise a survivor to verify first.
  const Entry* retire_or_doubt();
  const Entry* prune_or_doubt(std::uint64_t& horizon, std::unique_ptr<FileLock>& hold,
                              Pruning& pruning);
  // Takes out of `unwanted` what is held, or awaits a follower's metrics, and returns that.
  std::vector<const Entry*> spare_held(std::vector<const Entry*>& unwanted) const;
  static const Entry* first_unverified(std::span<const Entry* const> entries);
  void verify(const Entry& doubted);
  void record_history();
  void retire(std::span<const Entry* const> entries);
  void destroy_remains();
  void warn_of_damaged_bookkeeping();
  void warn_once(const std::string& message);
  void or_warn(const char* what, const std::function<void()>& work);

  Inventory& inventory_;
  std::optional<std::set<std::string>> scope_;
  std::string spared_;
  bool pruning_ = false;
  bool dry_run_ = false;
  bool withdrawals_unsynced_ = false;
  std::vector<Path> remains_;
  std::vector<std::string> unfinished_;
  std::uint64_t recorded_through_ = 0;
  std::uint64_t turn_ = 0;
  std::set<std::string> warned_;
};

}  // namespace waypost
