#include "catalog/state/locks.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <sstream>
#include <thread>

#include "io/durable.hpp"
#include "io/process.hpp"
#include "io/source.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kWriterSlot = 0;
constexpr std::uint64_t kMetadataSlot = 1;
constexpr std::uint64_t kHoldSlots = 2;  // Plus the commit number.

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
  std::istringstream(read_file(folder.fs, folder.writer()).value_or("")) >> holder.process.pid >>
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

std::unique_ptr<FileLock> await_metadata_slot(const Folder& folder, LockMode mode) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (auto lock = try_slot(folder, kMetadataSlot, mode)) {
    if (*lock) {
      return std::move(*lock);
    }
    if (std::chrono::steady_clock::now() > deadline) {
      fail<BusyError>("another process has been changing {} for 30 s; is it suspended?",
                      quote_path(folder.path));
    }
    std::this_thread::sleep_for(2ms);
    poll_interrupt();
  }
  return nullptr;
}

}  // namespace

WriterLock::WriterLock(Folder folder) : folder_(std::move(folder)) {
  const ProcessId self = this_process();
  auto lock = try_slot(folder_, kWriterSlot);
  if (lock && !*lock) {
    refuse(folder_, read_holder(folder_));
  }
  // Some file systems grant every lock, so see whether this one keeps out a second.
  if (lock && !try_slot(folder_, kWriterSlot).value_or(nullptr)) {
    lock_ = std::move(*lock);
  } else {
    const Holder holder = read_holder(folder_);
    if (holder.process.pid != self.pid && is_alive(holder.process).value_or(false)) {
      refuse(folder_, holder);
    }
    warn(compose("file locks do not work in {}; see to it that only one job writes there",
                 quote_path(folder_.path)));
  }
  lock_file_ = folder_.fs.open(folder_.locks(), OpenMode::Update);
  folder_.identity->folder = folder_.fs.stat(folder_.path, Links::Resolve).value_or(FileInfo());
  folder_.identity->locks = folder_.fs.stat(folder_.locks(), Links::Resolve).value_or(FileInfo());
  // The last writer may have been killed before it synced its settings, and this one does not
  // write them again if they are the same.
  folder_.fs.sync_directory(folder_.state());
  try {
    const std::string& line = folder_.identity->holder =
        compose("{} {} {}\n", self.pid, host_name(), self.machine);
    folder_.fs.remove(folder_.writer());
    write_all(*folder_.fs.open(folder_.writer(), OpenMode::Update), 0, bytes_of(line), Cache::Use);
  } catch (const IoError&) {
    // The holder's name only improves a message. On a full disk the run must still open, to resume.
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

MetadataLock::MetadataLock(const Folder& folder, Purpose purpose) : folder_(folder) {
  folder.check_identity();
  try {
    if (purpose == Purpose::DryRun) {
      if (!folder.fs.stat(folder.locks(), Links::Resolve)) {
        return;  // Then nobody holds anything.
      }
    } else if (!folder.is_locked_by_writer()) {  // A writer must keep to the lock file that it has.
      make_directories(folder.fs, folder.state());
    }
    lock_ = await_metadata_slot(folder,
                                purpose == Purpose::Hold ? LockMode::Shared : LockMode::Exclusive);
  } catch (const IoError& error) {
    if (purpose == Purpose::Change || !means_read_only(error)) {
      throw;
    }
  }
}

bool means_read_only(const IoError& error) {
  return error.code() == EROFS || error.code() == EACCES;
}

std::unique_ptr<FileLock> take_hold(const MetadataLock& lock, std::uint64_t commit) {
  return lock.is_enforced()
             ? try_slot(lock.folder(), kHoldSlots + commit, LockMode::Shared).value_or(nullptr)
             : nullptr;
}

bool is_held(const MetadataLock& lock, std::uint64_t commit) {
  return lock.is_enforced() &&
         is_taken(lock.folder().fs, lock.folder().locks(), kHoldSlots + commit);
}

// Each place is a file, because the slots of one file cannot be listed.
std::unique_ptr<FileLock> take_place(const MetadataLock& lock, std::uint64_t commit) {
  const Folder& folder = lock.folder();
  make_directories(folder.fs, folder.followers());
  for (const std::string& name : folder.fs.list(folder.followers())) {
    if (!is_place_taken(folder, name)) {
      folder.fs.remove(folder.followers() / name);
    }
  }
  return try_slot(folder.fs, folder.followers() / std::to_string(commit), 0, LockMode::Shared)
      .value_or(nullptr);
}

std::optional<std::uint64_t> last_place(const MetadataLock& lock) {
  const Folder& folder = lock.folder();
  std::optional<std::uint64_t> last;
  for (const std::string& name : folder.list_if_present(folder.followers())) {
    std::uint64_t commit = 0;
    std::from_chars(name.data(), name.data() + name.size(), commit);
    if (is_place_taken(folder, name)) {
      last = std::min(commit, last.value_or(commit));
    }
  }
  return last;
}

}  // namespace waypost
