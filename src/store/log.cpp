#include "store/log.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "io/memory.hpp"
#include "store/segment.hpp"
#include "value/messages.hpp"

namespace waypost::shm {
namespace {

constexpr std::uint64_t kWordBytes = 8;
constexpr std::uint64_t kLeastRoomBytes = 512U << 10U;
constexpr std::uint64_t kErasingReserveBytes = 64U << 10U;
constexpr std::uint64_t kMostLogBytes = kWordBytes * std::numeric_limits<std::uint32_t>::max();

struct alignas(64) LogHeader {
  std::atomic<std::uint64_t> tail;
  // Not 0 once a writer has lost the race to replace this log. The others then stop appending and
  // help, leaving this much room in the next, or small writes could starve a large one.
  std::atomic<std::uint64_t> wanted_bytes;
};

struct RecordHeader {
  std::uint64_t size_bytes;
  std::uint32_t previous;
};

std::uint64_t record_bytes(const Commands& commands) {
  return sizeof(RecordHeader) + round_up(commands.bytes().size(), kWordBytes);
}

std::uint32_t write_record(const Mapping& log, std::uint64_t offset, const Commands& commands) {
  const std::string& bytes = commands.bytes();
  log.at<RecordHeader>(offset) = {bytes.size(), 0};
  std::memcpy(log.bytes().data() + offset + sizeof(RecordHeader), bytes.data(), bytes.size());
  return static_cast<std::uint32_t>(offset / kWordBytes);
}

RecordHeader& record_at(const Mapping& log, std::uint32_t word) {
  return log.at<RecordHeader>(word * kWordBytes);
}

}  // namespace

std::string Log::file_name(std::uint32_t id) { return compose("{}{}", kLogPrefix, id); }

const Table& Log::current() {
  Position head = control_.head().load();
  while (!mapping_ || head.log != applied_.log) {
    if (!switch_to(head.log)) {
      const Position stale = std::exchange(head, control_.head().load());
      if (head.log == stale.log) {
        fail<DamagedError>(
            "files were deleted from the store at {}; close all its handles, and create it anew",
            quote_path(home_.path()));
      }
    }
  }
  if (head != applied_) {
    replay_to(head);
  }
  return table_;
}

bool Log::switch_to(std::uint32_t id) {
  auto mapping = share_segment(home_, file_name(id));
  if (mapping) {
    forget();
    mapping_ = std::move(mapping);
    applied_.log = id;
  }
  return mapping_ && applied_.log == id;
}

void Log::forget() {
  mapping_.reset();
  applied_ = {};
  table_ = {};
}

Effects Log::replay_to(Position target) {
  unapplied_.clear();
  for (auto word = target.word; word != applied_.word; word = record_at(*mapping_, word).previous) {
    unapplied_.push_back(word);
  }
  Effects last;
  try {
    for (auto word = unapplied_.rbegin(); word != unapplied_.rend(); ++word) {
      const RecordHeader& record = record_at(*mapping_, *word);
      last = table_.apply({reinterpret_cast<const char*>(&record + 1), record.size_bytes});
    }
  } catch (...) {
    forget();  // Half a record is applied.
    throw;
  }
  applied_ = target;
  return last;
}

Effects Log::commit(const Commands& commands, bool erasing) {
  const std::uint64_t size_bytes = record_bytes(commands);
  while (true) {
    current();
    const std::uint64_t offset = reserve(size_bytes, erasing);
    if (offset == 0) {
      replace(size_bytes);
      continue;
    }
    const Position ours{applied_.log, write_record(*mapping_, offset, commands)};
    for (Position head = applied_; head.log == ours.log;) {
      record_at(*mapping_, ours.word).previous = head.word;
      if (control_.head().compare_exchange_weak(head, ours)) {
        Effects effects = replay_to(ours);
        shrink_after(effects);
        return effects;
      }
    }
  }
}

void Log::shrink_after(const Effects& effects) {
  if (effects.erased_bytes > mapping_->bytes().size() / 4) {
    try {
      replace(0);
    } catch (const IoError&) {  // The write stands, and the memory comes back when the log fills.
    }
  }
}

std::uint64_t Log::reserve(std::uint64_t size_bytes, bool erasing) const {
  auto& header = mapping_->at<LogHeader>(0);
  if (!erasing && header.wanted_bytes.load() != 0) {
    return 0;
  }
  const std::uint64_t end = mapping_->bytes().size() - (erasing ? 0 : kErasingReserveBytes);
  for (std::uint64_t tail = header.tail.load(); tail + size_bytes <= end;) {
    if (header.tail.compare_exchange_weak(tail, tail + size_bytes)) {
      return tail;
    }
  }
  return 0;
}

void Log::replace(std::uint64_t wanted_bytes) {
  std::atomic<std::uint64_t>* asked = mapping_ ? &mapping_->at<LogHeader>(0).wanted_bytes : nullptr;
  wanted_bytes = std::max(wanted_bytes, asked != nullptr ? asked->load() : 0);
  const Commands snapshot = table_.snapshot();
  const std::uint64_t used = sizeof(LogHeader) + record_bytes(snapshot);
  // Room in proportion to the snapshot keeps the cost of a write constant as series grow.
  const std::uint64_t size_bytes =
      used + std::max(kLeastRoomBytes, used / 4) + wanted_bytes + kErasingReserveBytes;
  if (size_bytes > kMostLogBytes) {
    throw LimitError("a store's series and small values cannot pass 32 GiB; delete some");
  }
  const std::uint32_t id = control_.new_log_id();
  const Claim claim = create_segment(home_, file_name(id), size_bytes);
  const auto next = claim ? share_segment(home_, file_name(id)) : nullptr;
  if (!next) {
    return;
  }
  next->at<LogHeader>(0).tail = used;
  const Position first{id, write_record(*next, sizeof(LogHeader), snapshot)};
  if (Position head = applied_; control_.head().compare_exchange_strong(head, first)) {
    home_.remove(file_name(applied_.log));
    mapping_ = next;
    applied_ = first;
    return;
  }
  home_.remove(file_name(id));
  wanted_bytes = std::max(wanted_bytes, kWordBytes);
  for (std::uint64_t known = 0; asked != nullptr && known < wanted_bytes &&
                                !asked->compare_exchange_weak(known, wanted_bytes);) {
  }
}

}  // namespace waypost::shm
