#include "io/parallel_read.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "io/crc32.hpp"
#include "io/memory.hpp"
#include "io/progress.hpp"
#include "io/threads.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kTaskBytes = 4U << 20U;
constexpr std::uint64_t kSmallBytes = 32U << 10U;  // Not worth a system call of its own.

thread_local std::optional<bool> chosen_sharing;

// The innermost launcher comes first, since srun may start one torchrun that starts many workers.
bool has_launched_neighbours() {
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "SLURM_STEP_TASKS_PER_NODE"}) {
    if (const char* count = std::getenv(name)) {
      return std::strtol(count, nullptr, 10) > 1;  // SLURM's is as in "8(x2),4".
    }
  }
  return false;
}

// The share of an extent in one task.
struct Piece {
  std::size_t extent;
  std::uint64_t offset;
  std::uint64_t size;
  std::byte* into;
  std::uint32_t crc = 0;

  std::uint64_t end() const { return offset + size; }
};

bool is_huge(const Extent& extent) {
  return extent.into != nullptr && extent.size >= kHugePageBytes;
}

std::vector<Piece> split(std::span<const Extent> extents) {
  std::vector<Piece> pieces;
  pieces.reserve(extents.size());
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const Extent& extent = extents[i];
    for (std::uint64_t done = 0; done < extent.size;) {
      const std::uint64_t offset = extent.offset + done;
      const std::uint64_t size = std::min(extent.size - done, kTaskBytes - offset % kTaskBytes);
      pieces.push_back({i, offset, size, extent.into == nullptr ? nullptr : extent.into + done});
      done += size;
    }
  }
  return pieces;
}

// Neighbouring pieces within one aligned stretch of the file.
std::vector<std::span<Piece>> group(std::span<Piece> pieces) {
  std::vector<std::span<Piece>> tasks;
  std::size_t first = 0;
  for (std::size_t i = 1; i <= pieces.size(); ++i) {
    if (i == pieces.size() || pieces[i].offset / kTaskBytes != pieces[first].offset / kTaskBytes ||
        pieces[i].offset - pieces[i - 1].end() > kSmallBytes) {
      tasks.push_back(pieces.subspan(first, i - first));
      first = i;
    }
  }
  return tasks;
}

class TaskReader {
 public:
  TaskReader(const Source& source, Checksums checksums, bool is_shared)
      : source_(source),
        checksums_(checksums == Checksums::Compute),
        is_shared_(is_shared),
        scratch_(std::min(kTaskBytes, round_up(source.size(), kBlockBytes))) {}

  void read(std::span<Piece> task) {
    const std::uint64_t size = task.back().end() - task.front().offset;
    if (!is_shared_ && size >= kCacheSliceBytes && !source_.is_cached(task.front().offset, size)) {
      read_together(task, Cache::Bypass);
      return;
    }
    while (!task.empty()) {
      std::size_t small = 0;
      while (small < task.size() && task[small].size < kSmallBytes &&
             task[small].end() - task.front().offset <= kCacheSliceBytes) {
        ++small;
      }
      if (small > 0) {
        read_together(task.first(small), Cache::Use);
      } else {
        read_alone(task.front());
      }
      task = task.subspan(std::max<std::size_t>(small, 1));
    }
  }

 private:
  void read_together(std::span<Piece> pieces, Cache cache) {
    const std::uint64_t alignment = cache == Cache::Bypass ? kBlockBytes : 1;
    const std::uint64_t start = pieces.front().offset / alignment * alignment;
    const auto window = scratch_.bytes().first(round_up(pieces.back().end(), alignment) - start);
    source_.read(start, window, cache);
    for (Piece& piece : pieces) {
      for_each_slice(piece, [&](std::uint64_t at, std::uint64_t size) {
        const auto bytes = window.subspan(piece.offset - start + at, size);
        if (piece.into != nullptr) {
          std::memcpy(piece.into + at, bytes.data(), size);
        }
        return bytes;
      });
    }
  }

  void read_alone(Piece& piece) {
    for_each_slice(piece, [&](std::uint64_t at, std::uint64_t size) {
      const std::span bytes(piece.into != nullptr ? piece.into + at : scratch_.bytes().data(),
                            size);
      source_.read(piece.offset + at, bytes, Cache::Use);
      return bytes;
    });
  }

  template <class Fetch>
  void for_each_slice(Piece& piece, const Fetch& fetch) {
    for (std::uint64_t at = 0; at < piece.size; at += kCacheSliceBytes) {
      const std::uint64_t size = std::min(kCacheSliceBytes, piece.size - at);
      if (piece.into != nullptr && size >= kSmallBytes) {
        populate({piece.into + at, size});
      }
      const auto bytes = fetch(at, size);
      piece.crc = checksums_ ? crc32(bytes, piece.crc) : 0;
    }
  }

  const Source& source_;
  bool checksums_;
  bool is_shared_;
  Buffer scratch_;
};

}  // namespace

ReadSharing::ReadSharing(std::optional<bool> is_shared)
    : outer_(std::exchange(chosen_sharing, is_shared)) {}

ReadSharing::~ReadSharing() { chosen_sharing = outer_; }

std::vector<std::uint32_t> read_extents(const Source& source, std::span<const Extent> extents,
                                        Checksums checksums) {
  std::uint64_t total_bytes = 0;
  for (const Extent& extent : extents) {
    total_bytes += extent.size;
    if (is_huge(extent)) {
      advise_huge_pages({extent.into, extent.size});
    }
  }
  std::vector<Piece> pieces = split(extents);
  const auto tasks = group(pieces);
  const bool warm = tasks.size() < 2 || source.is_cached(0, source.size());
  const std::size_t threads =
      warm ? compute_threads() : std::max(compute_threads(), disk_threads());
  const bool is_shared = chosen_sharing.value_or(has_launched_neighbours());
  std::vector<std::optional<TaskReader>> readers(threads);
  std::atomic<std::uint64_t> unreported = 0;
  expect_work(total_bytes);
  parallel_for(tasks.size(), threads, [&](std::size_t task, std::size_t worker) {
    if (!readers[worker]) {
      readers[worker].emplace(source, checksums, is_shared);
    }
    for (const Piece& piece : tasks[task]) {
      unreported += piece.size;
      if (is_huge(extents[piece.extent]) && piece.offset == extents[piece.extent].offset) {
        collapse_around(piece.into);
        collapse_around(piece.into + extents[piece.extent].size - 1);
      }
    }
    readers[worker]->read(tasks[task]);
    if (worker == 0) {  // The caller's thread.
      finish_work(unreported.exchange(0));
    }
  });
  finish_work(unreported);

  std::vector<std::uint32_t> crcs(extents.size());
  for (const Piece& piece : pieces) {
    crcs[piece.extent] = join_crc32(crcs[piece.extent], piece.crc, piece.size);
  }
  return crcs;
}

}  // namespace waypost
