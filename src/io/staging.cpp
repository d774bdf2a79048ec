#include "io/staging.hpp"

#include <algorithm>
#include <new>

#include "io/file_system.hpp"
#include "io/memory_claim.hpp"
#include "io/threads.hpp"

namespace waypost {
namespace {

std::uint64_t capacity_of(const std::shared_ptr<Buffer>& buffer) { return buffer->bytes().size(); }

}  // namespace

// The slack lets a state grow a little without a new buffer. Untouched, it takes no memory.
std::uint64_t StagingPool::capacity_for(std::uint64_t size_bytes) const {
  const std::uint64_t roomy = round_up(size_bytes + size_bytes / 16, kBlockBytes);
  return std::min(roomy, limit_bytes_.value_or(roomy));
}

std::shared_ptr<Buffer> StagingPool::lease(std::uint64_t size_bytes, bool beside_others) {
  stop_prefaulting();
  if (limit_bytes_ && size_bytes > *limit_bytes_) {
    return nullptr;
  }
  const std::uint64_t capacity = capacity_for(size_bytes);
  const std::uint64_t limit = limit_bytes_.value_or(std::max(capacity, kAlwaysAllowedBytes));
  const auto fitting = [&] { return std::ranges::lower_bound(idle_, size_bytes, {}, capacity_of); };
  std::unique_lock lock(mutex_);
  wait_until(returned_, lock, [&] {
    return beside_others || fitting() != idle_.end() || leased_bytes_ + capacity <= limit;
  });

  std::shared_ptr<Buffer> buffer;
  if (const auto found = fitting(); found != idle_.end()) {
    buffer = *found;
    idle_.erase(found);
  } else {
    idle_.clear();  // All too small.
    auto claim = claim_memory(size_bytes, limit_bytes_);
    if (!claim) {
      return nullptr;
    }
    try {
      buffer = {new Buffer(capacity), [claim = std::move(claim)](Buffer* freed) { delete freed; }};
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }
  leased_bytes_ += buffer->bytes().size();
  return buffer;
}

void StagingPool::give_back(const std::shared_ptr<Buffer>& buffer) {
  const std::lock_guard lock(mutex_);
  leased_bytes_ -= buffer->bytes().size();
  idle_.insert(std::ranges::upper_bound(idle_, capacity_of(buffer), {}, capacity_of), buffer);
  returned_.notify_all();
}

std::shared_ptr<Buffer> StagingPool::prefault(std::uint64_t size_bytes) {
  {
    const std::lock_guard lock(mutex_);
    const auto fits = [&](const auto& buffer) { return buffer->bytes().size() >= size_bytes; };
    if (leased_bytes_ > 0 || std::ranges::any_of(idle_, fits) ||
        size_bytes <= kAlwaysAllowedBytes) {
      return nullptr;
    }
  }
  auto buffer = lease(size_bytes);
  if (!buffer) {
    return nullptr;
  }
  give_back(buffer);
  prefaulter_ = start_thread([this, buffer, size_bytes] {
    for (std::uint64_t at = 0; at < size_bytes && !stop_prefaulter_; at += kBlockBytes) {
      buffer->bytes()[at] = std::byte{0};
    }
  });
  return buffer;
}

void StagingPool::stop_prefaulting() {
  if (prefaulter_.joinable()) {
    stop_prefaulter_ = true;
    prefaulter_.join();
    stop_prefaulter_ = false;
  }
}

void StagingPool::clear() {
  stop_prefaulting();
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

}  // namespace waypost
