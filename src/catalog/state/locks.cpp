#include "catalog/state/locks.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <sstream>

#include "io/durable.hpp"
#include "io/heartbeat.hpp"
#include "io/process.hpp"
#include "io/source.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kWriterSlot = 0;
constexpr std::uint64_t kMetadataSlot = 1;
constexpr std::uint64_t kHoldSlots = 2;  // Plus the commit number.

constexpr std::chrono::seconds kLongestWait{30};

// Nothing if the file system has no locks; null if the slot is taken.
std::optional<std::unique_ptr<FileLock>> try_slot(FileSystem& fs, const Path& file,
                                                  std::uint64_t slot, LockMode mode) {
  try {
    return fs.try_lock(file, slot, mode);
  } catch (const IoError& error) {
    if (means_unsupported(error.code())) {
      return std::nullopt;
    }
    throw;
  }
}

std::optional<std::unique_ptr<FileLock>> try_slot(const Folder& folder, std::uint64_t slot,
                                                  LockMode mode = LockMode::Exclusive) {
  return try_slot(folder.fs, folder.locks(), slot, mode);
}

bool is_taken(FileSystem& fs, const Path& file, std::uint64_t slot) {
  const auto lock = try_slot(fs, file, slot, LockMode::Exclusive);
  return lock && !*lock;
}

// Some file systems grant every lock, so this sees whether one that is held keeps out a second.
bool do_locks_work(const Folder& folder, const FileLock* held, std::uint64_t slot) {
  try {
    return held != nullptr && is_taken(folder.fs, folder.locks(), slot);
  } catch (const IoError& error) {
    if (means_read_only(error)) {
      return true;
    }
    throw;
  }
}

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

struct Holder {
  ProcessId process;
  std::string host;
};

Holder read_holder(const Folder& folder) {
  Holder holder;
  std::istringstream(folder.read(folder.writer()).value_or("")) >> holder.process.pid >>
      holder.host >> holder.process.machine;
  return holder;
}

[[noreturn]] void refuse(const Folder& folder, const Holder& holder) {
  const std::string who =
      holder.host.empty() ? "another process"
                          : compose("process {} on {}", holder.process.pid, printable(holder.host));
  fail<BusyError>(
      "the run {} is open for writing in {}. Stop that process, or choose another folder; to "
      "only look, use waypost.open",
      quote_path(folder.path), who);
}

// A server keeps the locks of a machine that has died until that machine's lease ends, which on
// NFS takes about 90 s. Null if the holder lives, or keeps the lock for longer.
std::unique_ptr<FileLock> outlast_dead_machine(const Folder& folder) {
  using namespace std::chrono_literals;
  constexpr auto kLongestLease = 180s;
  constexpr auto kPause = 250ms;
  const Claims claims(folder, true, nullptr);
  const auto renewed = claims.remote_writer_renewed_ns();
  for (auto waited = 0ms; renewed && waited < kLongestLease; waited += kPause) {
    if (waited == 2 * kHeartbeatInterval) {
      const Holder holder = read_holder(folder);
      warn_of_silent_writer(folder, holder.process, holder.host, kLongestLease);
    }
    folder.fs.pause(kPause);
    poll_interrupt();
    if (auto lock = try_slot(folder, kWriterSlot).value_or(nullptr)) {
      return lock;
    }
    if (claims.remote_writer_renewed_ns() > renewed) {
      break;
    }
  }
  return nullptr;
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

WriterLock::WriterLock(Folder folder) : folder_(std::move(folder)) {
  const ProcessId self = this_process();
  auto lock = try_slot(folder_, kWriterSlot);
  if (lock && !*lock) {
    lock = outlast_dead_machine(folder_);
  }
  if (lock && !*lock) {
    refuse(folder_, read_holder(folder_));
  }
  lock_ = std::move(lock).value_or(nullptr);
  locks_work_ = do_locks_work(folder_, lock_.get(), kWriterSlot);
  if (!locks_work_) {
    const Holder holder = read_holder(folder_);  // Release 0.1 makes no claim.
    if (holder.process.pid != self.pid && is_alive(holder.process).value_or(false)) {
      refuse(folder_, holder);
    }
  }
  SoleClaim sole = claim_alone(folder_, {Subject::Kind::Writer}, locks_work_, {});
  if (sole.rival) {
    refuse(folder_, {sole.rival->process, sole.rival->host});
  }
  claim_ = std::move(sole.own);
  replaced_another_ = sole.listed.revoke_earlier_writers() || sole.revoked_another;
  if (!locks_work_) {
    warn(compose("file locks do not work in {}, so other jobs are kept out only by the files in {}",
                 quote_path(folder_.path), quote_path(folder_.claims())));
  }
  folder_.identity->claim = claim_->path();
  lock_file_ = folder_.fs.open(folder_.locks(), OpenMode::Update);
  folder_.identity->folder = folder_.fs.stat(folder_.path, Links::Resolve).value_or(FileInfo());
  folder_.identity->locks = folder_.fs.stat(folder_.locks(), Links::Resolve).value_or(FileInfo());
  // The last writer may have been killed before it synced its settings, and this one does not
  // write them again if they are the same.
  folder_.fs.sync_directory(folder_.state());
  try {
    // Containers on two machines can be alike in all but the random part.
    const std::string& line = folder_.identity->holder =
        compose("{} {} {} {}\n", self.pid, host_name(), self.machine, random_id());
    folder_.revalidate(folder_.writer());
    folder_.fs.remove(folder_.writer());
    write_all(*folder_.fs.open(folder_.writer(), OpenMode::Update), 0, bytes_of(line), Cache::Use);
  } catch (const IoError&) {
    // On a full disk the run must still open, to resume.
  }
  folder_.identity->locked = true;
}

WriterLock::~WriterLock() {
  try {
    folder_.check_identity();
    folder_.fs.remove(folder_.writer());
  } catch (const IoError&) {
    // The next writer replaces it.
  }
  folder_.identity->locked = false;
}

bool WriterLock::is_enforced() const {
  return (locks_work_ && folder_.mount().lock_domain == 0) || !claim_->path().empty();
}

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
  if (folder_.mount().is_shared) {  // This machine must not go by the listings that it has cached.
    for (const Path& each : {folder_.path, folder_.groups(), folder_.pins(), folder_.additions(),
                             folder_.followers()}) {
      folder_.fs.touch(each);
    }
  }
}

void MetadataLock::confirm() const {
  if (is_lost()) {
    fail<BusyError>(
        "this process stalled for so long while it changed {} that another went ahead; try again",
        quote_path(folder_.path));
  }
}

bool MetadataLock::may_miss_changes() const {
  return std::ranges::any_of(claims_->foreign(), [&](const ListedClaim& claim) {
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
  return reaches_writer || !claim->path().empty() ? std::move(claim) : nullptr;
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
    make_directories(folder_.fs, folder_.followers());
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
