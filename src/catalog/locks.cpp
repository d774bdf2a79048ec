#include "catalog/locks.hpp"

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
constexpr std::uint64_t kShortSlot = 1;

// Nothing if the file system has no locks; null if the slot is taken.
std::optional<std::unique_ptr<FileLock>> try_slot(const Folder& folder, std::uint64_t slot) {
  try {
    return folder.fs.try_lock(folder.locks(), slot, LockMode::Exclusive);
  } catch (const IoError& error) {
    if (means_unsupported(error.code())) {
      return std::nullopt;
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
  const std::string who = holder.host.empty() ? "another process"
                                              : fmt::format("process {} on {}", holder.process.pid,
                                                            printable(holder.host));
  fail<BusyError>(
      "the run {} is open for writing in {}. Stop that process, or choose another folder; to "
      "only look, use waypost.open",
      quote_path(folder.path), who);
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
    warn(fmt::format("file locks do not work in {}; see to it that only one job writes there",
                     quote_path(folder_.path)));
  }
  try {
    const std::string line = fmt::format("{} {} {}\n", self.pid, host_name(), self.machine);
    folder_.fs.remove(folder_.writer());
    write_all(*folder_.fs.open(folder_.writer(), OpenMode::Update), 0, bytes_of(line), Cache::Use);
  } catch (const IoError&) {
    // It only improves a message. On a full disk the run must still open, to resume.
  }
}

WriterLock::~WriterLock() {
  try {
    folder_.fs.remove(folder_.writer());
  } catch (const IoError&) {
    // The next writer replaces it.
  }
}

std::unique_ptr<FileLock> take_short_lock(const Folder& folder) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (auto lock = try_slot(folder, kShortSlot)) {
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

}  // namespace waypost
