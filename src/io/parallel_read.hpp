// Reads many extents, which are ranges of a file, at once, and checksums them on the way.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "io/source.hpp"

namespace waypost {

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::byte* into = nullptr;  // Null to checksum only.
};

enum class Checksums : std::uint8_t { Skip, Compute };

// What is not in the page cache is read past it, which is quicker for one reader. Where other
// processes on this machine read the same bytes, it is read through the cache, so that storage
// delivers it once. By default that is so in a process whose launcher, such as torchrun, srun or
// mpirun, has started several here. While a ReadSharing lives, it decides for its thread instead.
class ReadSharing {
 public:
  // No value leaves it to the default.
  explicit ReadSharing(std::optional<bool> is_shared);
  ReadSharing(const ReadSharing&) = delete;
  ReadSharing& operator=(const ReadSharing&) = delete;
  ~ReadSharing();

 private:
  std::optional<bool> outer_;
};

// Returns the CRC-32 of each extent, or zeros. The extents lie within the source, in file order,
// and do not overlap.
std::vector<std::uint32_t> read_extents(const Source& source, std::span<const Extent> extents,
                                        Checksums checksums);

}  // namespace waypost
