// The locks that anyone may take beside a folder's writer. Each is a file lock together with a
// claim, which carries it to machines that the file lock does not reach. It ends with its process:
// at once, or when the claim lapses.
//
//   The metadata lock  orders what may happen beside the writer: pinning, holding, reporting,
//                      moving the links and retiring. It is held for milliseconds.
//   A hold             keeps one checkpoint from being retired while somebody reads it.
//   A place            shows how far a follower has got, so that what lies ahead waits for it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "catalog/state/claims.hpp"

namespace waypost {

// A function that takes one as a parameter must be called with it held. Whoever holds it sees all
// that earlier holders did, on whichever machine. The folder must outlive it.
class MetadataLock {
 public:
  enum class Purpose : std::uint8_t {
    Change,
    Hold,    // Shared with others who hold. Without the right to write, it holds nothing.
    DryRun,  // Creates no file. Without the right to write, it holds nothing.
  };

  // Throws BusyError after a long wait.
  explicit MetadataLock(const Folder& folder, Purpose purpose = Purpose::Change);

  const Folder& folder() const { return folder_; }

  // A process that stalls for long is taken for dead, and loses the lock. So call one of these
  // after a change that others must see. `confirm` throws BusyError.
  bool is_lost() const { return claim_ && claim_->is_revoked(); }
  void confirm() const;

  // Whether the promise above fails: this machine could not refresh its listings, or another
  // machine uses the folder and one of the two mounts lags.
  bool may_miss_changes() const;

  // Null if that would keep nobody from retiring the checkpoint.
  [[nodiscard]] std::unique_ptr<FileLock> take_hold(std::uint64_t commit) const;
  bool is_held(std::uint64_t commit) const;

  // `commit` is 0 for a follower at its start. Also removes the places that nobody has any more.
  [[nodiscard]] std::unique_ptr<FileLock> take_place(std::uint64_t commit) const;
  // The place of the living follower that is furthest behind, if there is one.
  std::optional<std::uint64_t> last_place() const;

  // Removes the claims that killed processes have left.
  void sweep_claims() const;

 private:
  void acquire(Purpose purpose);
  bool do_locks_reach_all() const { return locks_work_ && folder_.mount().lock_domain == 0; }
  // The commits of the foreign claims of this kind that have not lapsed.
  const std::set<std::uint64_t>& claimed_elsewhere(Subject::Kind kind) const;

  const Folder& folder_;
  std::unique_ptr<FileLock> lock_;
  bool locks_work_ = false;
  std::unique_ptr<Claim> claim_;
  std::optional<Claims> claims_;
  bool has_old_listings_ = false;
  mutable std::map<Subject::Kind, std::set<std::uint64_t>> claimed_elsewhere_;
};

}  // namespace waypost
