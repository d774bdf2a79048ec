// Carries out retention plans in a folder. To retire a checkpoint is to remove it by the rules.
//
//   1. Under the metadata lock, a plan is made, and the history and the links are brought up to
//   date.
//   2. If a successor is unverified, the lock is let go, its every byte is read, and step 1
//   follows.
//   3. Otherwise the journal is synced, and each unwanted checkpoint is withdrawn.
//   4. Without the lock, the remains are destroyed.
#pragma once

#include <functional>
#include <set>
#include <utility>

#include "catalog/retention/plan.hpp"
#include "value/messages.hpp"

namespace waypost {

// The warning for a plan that has an `absent_metric`.
std::string absent_metric_text(const Folder& folder, const std::string& metric);

// For one thread at a time.
class Retirer {
 public:
  enum class Role : std::uint8_t {
    Writer,
    Pruner,  // May work beside the writer.
    DryRun,  // Verifies as a pruner does, and writes nothing.
  };
  using Planner = std::function<RetentionPlan(const MetadataLock&)>;

  explicit Retirer(Inventory& inventory, Role role = Role::Writer)
      : inventory_(inventory), role_(role) {}

  // These three return the names that went.

  // Goes through the steps above. A checkpoint that cannot be removed gives a warning.
  std::vector<std::string> retire(const Planner& make_plan);
  // For after a commit. Trouble here cannot undo the save, so it warns, and the next call tries
  // again.
  std::vector<std::string> apply_retention(const RetentionOptions& options = {});
  // Removes these whatever the rules say, unless they are pinned or held.
  std::vector<std::string> remove(const std::set<std::string>& names);

  // What the last plan would have made slim, once its successors were verified. See `Slimmer`.
  std::vector<Slimming> take_slimmings() { return std::exchange(slimmings_, {}); }

  // `plan_retention`, which also spares what is held, or awaits the metrics of a follower, or could
  // be wanted by a machine whose changes show late.
  RetentionPlan plan(const MetadataLock& lock, RetentionOptions options);

  // Notes what a check of every byte found, in the journal too if it is news.
  void record_integrity(const std::string& name, const Integrity& integrity);

  // Brings the history and the links up to date, as if `leaving` were gone. Warns if it cannot, and
  // returns false if a link could be left pointing at one of those.
  bool update_bookkeeping(const MetadataLock& lock, Entries leaving = {});
  bool move_links(const MetadataLock& lock, Entries leaving = {});
  // Adds the saves that the journal lacks.
  void record_history(const MetadataLock& lock);
  // Destroys these too. What cannot be destroyed gives a warning, and is tried again next time.
  void destroy_remains(std::span<const Path> more = {});

 private:
  bool rests_on_unchanged_files(const RetentionPlan& plan);
  void verify(const Entry& entry);
  std::vector<std::string> withdraw_all(const MetadataLock& lock, Entries entries);
  // Returns whether it worked.
  bool or_warn(const char* what, const std::function<void()>& work);

  Inventory& inventory_;
  const Role role_;
  std::vector<Path> remains_;
  std::vector<Slimming> slimmings_;
  bool remains_unsynced_ = false;
  std::uint64_t recorded_through_ = 0;  // The journal has every commit up to this one.
  std::uint64_t round_ = 0;
  OnceWarner warn_once_;
};

}  // namespace waypost
