#include "io/memory_claim.hpp"

#include <fcntl.h>

namespace waypost {
namespace {

// The file is read-only, which allows only shared locks. So a range is locked first, and given up
// again if another process turns out to have any of it. Where locks fail, the claim stands alone.
bool lock_free_range(const Descriptor& file, std::uint64_t size_bytes, std::uint64_t end) {
  const auto request = [&](int command, short type, std::uint64_t start) {
    struct flock range {};
    range.l_type = type;
    range.l_start = static_cast<off_t>(start);
    range.l_len = static_cast<off_t>(size_bytes);
    if (::fcntl(file.number(), command, &range) != 0) {
      range.l_type = F_UNLCK;
    }
    return range;
  };
  for (std::uint64_t start = 0; start + size_bytes <= end;) {
    request(F_OFD_SETLK, F_RDLCK, start);
    const struct flock other = request(F_OFD_GETLK, F_WRLCK, start);
    if (other.l_type == F_UNLCK || other.l_len == 0) {  // An endless lock is not a claim.
      return true;
    }
    request(F_OFD_SETLK, F_UNLCK, start);
    start = static_cast<std::uint64_t>(other.l_start + other.l_len);
  }
  return false;
}

}  // namespace

std::shared_ptr<MemoryClaim> claim_within(std::uint64_t size_bytes,
                                          std::span<const MemoryLimit> limits) {
  auto claim = std::make_shared<MemoryClaim>();
  for (const MemoryLimit& limit : limits) {
    const Descriptor& file = claim->locks.emplace_back(limit.file, O_RDONLY);
    if (!lock_free_range(file, size_bytes, limit.free_bytes / 2)) {
      return nullptr;
    }
  }
  return claim;
}

std::shared_ptr<MemoryClaim> claim_memory(std::uint64_t size_bytes,
                                          std::optional<std::uint64_t> limit_bytes) {
  if (size_bytes <= limit_bytes.value_or(kAlwaysAllowedBytes)) {
    return std::make_shared<MemoryClaim>();
  }
  return limit_bytes ? nullptr : claim_within(size_bytes, memory_limits());
}

}  // namespace waypost
