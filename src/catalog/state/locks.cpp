#include "catalog/state/locks.hpp"

#include <algorithm>
#include <charconv>

#include "catalog/state/slots.hpp"
#include "io/durable.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::chrono::seconds kLongestWait{30};

// A process that lost the metadata lock may be about to replace the journal by an older copy.
void remove_journal_drafts(const Folder& folder) {
  folder.fs.touch(folder.state());
  for (const std::string& name : folder.fs.list(folder.state())) {
    if (name.starts_with(".journal.")) {
      folder.fs.remove(folder.state() / name);
    }
  }
}

// This process may not lock another user's file. Were that an error, it would stop all retiring.
bool is_place_taken(const Folder& folder, const std::string& name) {
  try {
    return is_taken(folder.fs, folder.followers() / name, 0);
  } catch (const IoError& error) {
    if (means_read_only(error)) {
      return false;
    }
    throw;
  }
}

[[noreturn]] void give_up_waiting(const Folder& folder) {
  fail<BusyError>("another process has been changing {} for {} s; is it suspended?",
                  quote_path(folder.path), kLongestWait.count());
}

std::unique_ptr<FileLock> await_metadata_slot(const Folder& folder, LockMode mode) {
  using namespace std::chrono_literals;
  for (auto waited = 0ms; auto lock = try_slot(folder, kMetadataSlot, mode);) {
    if (*lock) {
      return std::move(*lock);
    }
    if (waited > kLongestWait) {
      give_up_waiting(folder);
    }
    const auto pause = waited < 500ms ? 2ms : kPollInterval;
    folder.fs.pause(pause);
    waited += pause;
    poll_interrupt();
  }
  return nullptr;
}

}  // namespace

MetadataLock::MetadataLock(const Folder& folder, Purpose purpose) : folder_(folder) {
  folder.check_identity();
  try {
    acquire(purpose);
  } catch (const IoError& error) {
    if (purpose == Purpose::Change || !means_read_only(error)) {
      throw;
    }
  }
  if (!claims_) {
    claims_.emplace(folder, locks_work_, nullptr);
  }
}

void MetadataLock::acquire(Purpose purpose) {
  if (purpose == Purpose::DryRun) {
    if (!folder_.stat(folder_.locks())) {
      return;  // Then nobody holds anything.
    }
  } else if (!folder_.is_locked_by_writer()) {  // A writer must keep to the lock file that it has.
    make_directories(folder_.fs, folder_.state());
  }
  lock_ = await_metadata_slot(folder_,
                              purpose == Purpose::Hold ? LockMode::Shared : LockMode::Exclusive);
  locks_work_ = do_locks_work(folder_, lock_.get(), kMetadataSlot);
  if (purpose == Purpose::DryRun) {
    return;
  }
  SoleClaim sole = claim_alone(folder_, {Subject::Kind::Metadata}, locks_work_, kLongestWait);
  if (sole.rival) {
    give_up_waiting(folder_);
  }
  claim_ = std::move(sole.own);
  claims_.emplace(std::move(sole.listed));
  if (sole.revoked_another) {
    remove_journal_drafts(folder_);
  }
  has_old_listings_ = !folder_.refresh_listings() && purpose == Purpose::Change;
}

void MetadataLock::confirm() const {
  if (is_lost()) {
    fail<BusyError>(
        "this process stalled for so long while it changed {} that another went ahead; try again",
        quote_path(folder_.path));
  }
}

bool MetadataLock::may_miss_changes() const {
  return has_old_listings_ ||
         std::ranges::any_of(claims_->foreign(), [&](const ListedClaim& claim) {
           return (claim.lags || folder_.mount().lags) &&
                  claim.lock_domain != folder_.mount().lock_domain && claims_->life_of(claim);
         });
}

const std::set<std::uint64_t>& MetadataLock::claimed_elsewhere(Subject::Kind kind) const {
  if (!claimed_elsewhere_.contains(kind)) {
    std::set<std::uint64_t> commits;
    for (const ListedClaim& claim : claims_->foreign()) {
      if (claim.subject.kind == kind && claims_->life_of(claim)) {
        commits.insert(claim.subject.commit);
      }
    }
    claimed_elsewhere_[kind] = std::move(commits);
  }
  return claimed_elsewhere_[kind];
}

std::unique_ptr<FileLock> MetadataLock::take_hold(std::uint64_t commit) const {
  auto lock =
      lock_ ? try_slot(folder_, kHoldSlots + commit, LockMode::Shared).value_or(nullptr) : nullptr;
  const bool reaches_writer = lock && do_locks_reach_all();
  if (!claim_) {
    return reaches_writer ? std::move(lock) : nullptr;
  }
  auto claim = std::make_unique<Claim>(folder_, Subject{Subject::Kind::Hold, commit}, locks_work_,
                                       std::move(lock));
  confirm();
  return reaches_writer || claim->was_made() ? std::move(claim) : nullptr;
}

bool MetadataLock::is_held(std::uint64_t commit) const {
  return (lock_ && is_taken(folder_.fs, folder_.locks(), kHoldSlots + commit)) ||
         claimed_elsewhere(Subject::Kind::Hold).contains(commit);
}

// A place's lock has a file of its own, because the slots of one file cannot be listed. Where locks
// hold on one mount only, the claim must do: any other mount would find that file free, and remove
// it.
std::unique_ptr<FileLock> MetadataLock::take_place(std::uint64_t commit) const {
  std::unique_ptr<FileLock> lock;
  if (do_locks_reach_all()) {
    folder_.make_state_folder(folder_.followers());
    for (const std::string& name : folder_.fs.list(folder_.followers())) {
      if (!is_place_taken(folder_, name)) {
        folder_.fs.remove(folder_.followers() / name);
      }
    }
    lock = try_slot(folder_.fs, folder_.followers() / std::to_string(commit), 0, LockMode::Shared)
               .value_or(nullptr);
  }
  const bool is_locked = lock != nullptr;
  return std::make_unique<Claim>(folder_, Subject{Subject::Kind::Place, commit}, is_locked,
                                 std::move(lock));
}

std::optional<std::uint64_t> MetadataLock::last_place() const {
  std::set<std::uint64_t> places = claimed_elsewhere(Subject::Kind::Place);
  for (const std::string& name : folder_.list_if_present(folder_.followers())) {
    std::uint64_t commit = 0;
    std::from_chars(name.data(), name.data() + name.size(), commit);
    if (lock_ && is_place_taken(folder_, name)) {
      places.insert(commit);
    }
  }
  return places.empty() ? std::nullopt : std::optional(*places.begin());
}

void MetadataLock::sweep_claims() const { claims_->sweep(); }

}  // namespace waypost
