#include "catalog/state/writer_lock.hpp"

#include <algorithm>
#include <sstream>

#include "catalog/state/slots.hpp"
#include "io/heartbeat.hpp"
#include "io/source.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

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

}  // namespace

bool is_writer_this_process(const Folder& folder) {
  const ProcessId holder = read_holder(folder).process;
  return holder.pid == this_process().pid && holder.machine == this_process().machine;
}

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
  // Containers on two machines can be alike in all but the random part.
  folder_.identity->holder =
      compose("{} {} {} {}\n", self.pid, host_name(), self.machine, random_id());
  folder_.identity->is_named = folder_.identity->is_replaced = false;
  write_name();
  folder_.identity->locked = true;
}

void WriterLock::write_name() {
  try {
    folder_.revalidate(folder_.writer());
    folder_.fs.remove(folder_.writer());
    write_all(*folder_.fs.open(folder_.writer(), OpenMode::Update), 0,
              bytes_of(folder_.identity->holder), Cache::Use);
    folder_.identity->is_named = true;
  } catch (const IoError&) {
    // On a full disk the run must still open, to resume.
  }
}

bool WriterLock::restore_claim() {
  if (claim_ && claim_->was_made() && !claim_->is_revoked()) {
    return false;
  }
  folder_.check_identity();
  if (!claim_->make()) {
    if (!is_enforced() && !std::exchange(has_warned_, true)) {
      warn(compose("this job cannot write in {}, so a job on another machine would not be refused",
                   quote_path(folder_.claims())));
    }
    return false;
  }
  const Claims claims(folder_, locks_work_, claim_.get());
  if (std::ranges::any_of(claims.foreign(), [&](const ListedClaim& each) {
        return each.subject.kind == Subject::Kind::Writer && claims.life_of(each);
      })) {
    give_way();
  }
  folder_.identity->is_named = false;
  write_name();
  return true;
}

void WriterLock::give_way() {
  folder_.identity->is_replaced = true;
  claim_.reset();
  folder_.check_identity();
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
  return (locks_work_ && folder_.mount().lock_domain == 0) || claim_->was_made();
}

}  // namespace waypost
