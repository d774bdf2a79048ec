#include "io/parallel_write.hpp"

#include <algorithm>
#include <atomic>
#include <exception>

#include "io/crc32.hpp"
#include "io/progress.hpp"
#include "io/source.hpp"
#include "io/threads.hpp"
#include "value/geometry.hpp"
#include "value/nan.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kChunkBytes = 8U << 20U;
constexpr std::uint64_t kCopyTaskBytes = 4U << 20U;

bool is_fed(const Part& part) {
  return part.source.storage && part.source.storage->data == nullptr;
}

bool is_in_host(const Part& part) { return part.source.storage && !is_fed(part); }

// Calls `visit(part, from, bytes)` for the share of each part in a window of the file.
template <class Visit>
void for_each_share(const Plan& plan, std::uint64_t offset, std::span<std::byte> window,
                    const Visit& visit) {
  const std::uint64_t end = offset + window.size();
  auto part = std::partition_point(plan.parts.begin(), plan.parts.end(),
                                   [&](const Part& p) { return p.offset + p.size <= offset; });
  for (; part != plan.parts.end() && part->offset < end; ++part) {
    const std::uint64_t first = std::max(part->offset, offset);
    const std::uint64_t size = std::min(part->offset + part->size, end) - first;
    if (size > 0) {
      visit(*part, first - part->offset, window.subspan(first - offset, size));
    }
  }
}

// `feeder` is there if the result is not empty.
std::vector<FeedRequest> requests_in(const Plan& plan, std::uint64_t offset,
                                     std::span<std::byte> window, const Feeder* feeder) {
  std::vector<FeedRequest> requests;
  for_each_share(plan, offset, window, [&](const Part& part, std::uint64_t from, auto into) {
    if (is_fed(part)) {
      requests.push_back({&part, from, into});
    }
  });
  if (!requests.empty() && feeder == nullptr) {
    throw UsageError("a tensor has no data; give its storage an address in host memory");
  }
  return requests;
}

// What one chunk holds of a part.
struct Share {
  std::size_t part;
  std::uint64_t size;
  std::uint32_t crc = 0;
  bool has_nan = false;
};

// Each slice is searched while its checksum has left it in the cache.
Share examine(std::size_t number, const Part& part, std::span<const std::byte> bytes) {
  Share share{number, bytes.size()};
  for (std::size_t at = 0; at < bytes.size(); at += kCacheSliceBytes) {
    const auto slice = bytes.subspan(at, std::min(kCacheSliceBytes, bytes.size() - at));
    share.crc = crc32(slice, share.crc);
    share.has_nan = share.has_nan || (part.searched_as && holds_nan(*part.searched_as, slice));
  }
  return share;
}

// Takes chunks through copy, checksum, framing and write, several at once. A part's checksum runs
// across chunks, so each chunk takes a short turn, in order, between its checksum and its write.
class Pipeline {
 public:
  // Without `source_copies`, `memory` holds the whole filled file; with it, a ring of chunks.
  Pipeline(Plan& plan, Sink& sink, std::span<std::byte> memory, bool source_copies)
      : plan_(plan),
        sink_(sink),
        memory_(memory),
        source_copies_(source_copies),
        chunks_((plan.size + kChunkBytes - 1) / kChunkBytes),
        busy_((memory.size() + kChunkBytes - 1) / kChunkBytes),
        crcs_(plan.parts.size()) {}

  // `prepare(offset, window)` runs on this thread, for each chunk in order, before the rest.
  template <class Prepare>
  void run(const Prepare& prepare) {
    sink_.prepare(plan_.size);
    write_chunks(prepare);
    if (const std::string head = plan_.framing->head(crcs_); !head.empty()) {
      sink_.write(0, bytes_of(head));
    }
  }

 private:
  template <class Prepare>
  void write_chunks(const Prepare& prepare) {
    if (chunks_ == 1 || !sink_.is_concurrent()) {
      for (std::size_t chunk = 0; chunk < chunks_; ++chunk) {
        prepare(chunk * kChunkBytes, window(chunk));
        process(chunk);
        poll_interrupt();
      }
      return;
    }
    std::vector<std::thread> workers;
    guarded([&] {
      while (workers.size() < std::min(disk_threads(), chunks_)) {
        workers.push_back(start_thread([this] { guarded([this] { work(); }); }));
      }
      for (std::size_t chunk = 0; chunk < chunks_ && claim_slot(chunk); ++chunk) {
        prepare(chunk * kChunkBytes, window(chunk));
        advance([&] { ++prepared_; });
      }
    });
    for (std::thread& worker : workers) {
      worker.join();
    }
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  }

  std::span<std::byte> window(std::size_t chunk) const {
    return memory_.subspan(chunk % busy_.size() * kChunkBytes,
                           std::min(kChunkBytes, plan_.size - chunk * kChunkBytes));
  }

  template <class Change>
  void advance(const Change& change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  // Returns false if the pipeline has failed.
  bool await(const std::function<bool()>& ready) {
    std::unique_lock lock(mutex_);
    wait_until(changed_, lock, [&] { return failure_ || ready(); });
    return !failure_;
  }

  template <class Body>
  void guarded(const Body& body) {
    try {
      body();
    } catch (...) {
      advance([&] { failure_ = failure_ ? failure_ : std::current_exception(); });
    }
  }

  bool claim_slot(std::size_t chunk) {
    const std::size_t slot = chunk % busy_.size();
    const bool healthy = await([&] { return !busy_[slot]; });
    advance([&] { busy_[slot] = true; });
    return healthy;
  }

  void work() {
    for (std::size_t chunk = next_++; chunk < chunks_; chunk = next_++) {
      if (!await([&] { return prepared_ > chunk; })) {
        return;
      }
      process(chunk);
      advance([&] { busy_[chunk % busy_.size()] = false; });
    }
  }

  void process(std::size_t chunk) {
    std::vector<Share> shares;
    const std::uint64_t offset = chunk * kChunkBytes;
    for_each_share(plan_, offset, window(chunk),
                   [&](const Part& part, std::uint64_t from, std::span<std::byte> bytes) {
                     if (source_copies_ && !is_fed(part)) {
                       gather(part.source, from, bytes);
                     }
                     const auto index = static_cast<std::size_t>(&part - plan_.parts.data());
                     shares.push_back(examine(index, part, bytes));
                   });
    if (!await([&] { return framed_ == chunk; })) {
      return;
    }
    for (const Share& share : shares) {
      crcs_[share.part] = join_crc32(crcs_[share.part], share.crc, share.size);
      if (share.has_nan) {
        plan_.on_nan(share.part);
      }
    }
    plan_.framing->write(offset, window(chunk), crcs_);
    advance([&] { ++framed_; });
    sink_.write(offset, window(chunk));
  }

  Plan& plan_;
  Sink& sink_;
  const std::span<std::byte> memory_;
  const bool source_copies_;
  const std::size_t chunks_;
  std::atomic<std::size_t> next_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> busy_;
  std::size_t prepared_ = 0;
  std::size_t framed_ = 0;
  std::exception_ptr failure_;
  std::vector<std::uint32_t> crcs_;  // Belongs to the chunk whose turn it is.
};

class MemorySink final : public Sink {
 public:
  explicit MemorySink(std::span<std::byte> file) : file_(file) {}

  bool is_concurrent() const override { return true; }
  void prepare(std::uint64_t /*total_bytes*/) override {}
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    streaming_copy(file_.subspan(offset, bytes.size()), bytes.data());
  }

 private:
  std::span<std::byte> file_;
};

void copy_host_parts(const Plan& plan, std::span<std::byte> file) {
  const std::size_t tasks = (plan.size + kCopyTaskBytes - 1) / kCopyTaskBytes;
  std::uint64_t host_bytes = 0;
  for (const Part& part : plan.parts) {
    host_bytes += is_in_host(part) ? part.size : 0;
  }
  // Starting a thread costs more than a small copy does.
  const std::size_t threads = std::min(compute_threads(), host_bytes / kCopyTaskBytes + 1);
  parallel_for(tasks, threads, [&](std::size_t task, std::size_t /*worker*/) {
    const std::uint64_t offset = task * kCopyTaskBytes;
    const auto window = file.subspan(offset, std::min(kCopyTaskBytes, plan.size - offset));
    for_each_share(plan, offset, window, [](const Part& part, std::uint64_t from, auto into) {
      if (!is_in_host(part)) {
        return;
      }
      if (part.source.is_contiguous()) {
        streaming_copy(into, part.source.data() + from);
      } else {
        gather(part.source, from, into);
      }
    });
  });
}

}  // namespace

void fill(Plan& plan, const std::shared_ptr<Buffer>& staging, Feeder* feeder,
          const std::shared_ptr<Arrival>& arrival) {
  const auto file = staging->bytes().first(plan.size);
  try {
    if (const auto requests = requests_in(plan, 0, file, feeder); requests.empty()) {
      arrival->finish();
    } else {
      feeder->start_feeding(staging, requests, arrival);
    }
  } catch (...) {
    arrival->fail<Error>("its copy did not start");
    throw;
  }
  copy_host_parts(plan, file);
  for (Part& part : plan.parts) {
    part.source = Tensor();
  }
}

void write_staged(Plan& plan, const Buffer& staging, Arrival& arrival, Sink& sink) {
  Pipeline(plan, sink, staging.bytes(), false).run([&](std::uint64_t offset, auto window) {
    arrival.await(offset + window.size());
  });
  arrival.await_end();
}

void stream(Plan& plan, Sink& sink, Feeder* feeder) {
  const std::size_t slots = sink.is_concurrent() ? disk_threads() + 1 : 1;
  const std::uint64_t ring_bytes = std::min(plan.size, slots * kChunkBytes);
  const auto ring = feeder != nullptr && std::ranges::any_of(plan.parts, is_fed)
                        ? feeder->ring(ring_bytes)
                        : std::make_shared<Buffer>(ring_bytes);
  expect_work(plan.size);
  Pipeline pipeline(plan, sink, ring->bytes().first(ring_bytes), true);
  pipeline.run([&](std::uint64_t offset, auto window) {
    if (const auto requests = requests_in(plan, offset, window, feeder); !requests.empty()) {
      feeder->feed(ring, requests);
    }
    finish_work(window.size());
  });
  if (feeder != nullptr) {
    feeder->finish();
  }
}

void write_unchecked(Plan& plan, std::span<std::byte> file, Feeder* feeder) {
  if (std::ranges::any_of(plan.parts, is_fed)) {  // Devices feed only buffers that they can pin.
    MemorySink sink(file);
    return stream(plan, sink, feeder);
  }
  copy_host_parts(plan, file);
  plan.framing->write(0, file, std::vector<std::uint32_t>(plan.parts.size()));
}

}  // namespace waypost
