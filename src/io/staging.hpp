// Staging is the memory that a save is copied to, and that holds the copy while it is written.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "io/memory.hpp"

namespace waypost {

// Reuses its buffers, and bounds their total size. One thread leases; any may give back.
class StagingPool {
 public:
  // Without a limit, there is room for one snapshot, if io/memory_claim.hpp allows it.
  explicit StagingPool(std::optional<std::uint64_t> limit_bytes) : limit_bytes_(limit_bytes) {}
  StagingPool(const StagingPool&) = delete;
  StagingPool& operator=(const StagingPool&) = delete;
  ~StagingPool() { clear(); }

  // Waits until there is room. Returns null if there never will be, and the caller then streams.
  // A lease that is `beside_others` is part of the same snapshot as all that are out, and so waits
  // for none of them.
  std::shared_ptr<Buffer> lease(std::uint64_t size_bytes, bool beside_others = false);
  void give_back(const std::shared_ptr<Buffer>& buffer);

  // Takes a new buffer's page faults in the background, so that the first save need not.
  // Returns that buffer, for a device to pin, or null if there is nothing to prepare.
  std::shared_ptr<Buffer> prefault(std::uint64_t size_bytes);

  // Frees the buffers. None may be on lease.
  void clear();

 private:
  std::uint64_t capacity_for(std::uint64_t size_bytes) const;
  void stop_prefaulting();

  const std::optional<std::uint64_t> limit_bytes_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::shared_ptr<Buffer>> idle_;  // The smallest comes first.
  std::uint64_t leased_bytes_ = 0;
  std::thread prefaulter_;
  std::atomic<bool> stop_prefaulter_ = false;
};

}  // namespace waypost
