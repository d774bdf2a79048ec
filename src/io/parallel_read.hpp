// Reads many extents, which are ranges of a file, at once, and checksums them on the way.
#pragma once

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

// Returns the CRC-32 of each extent, or zeros. The extents lie within the source, in file order,
// and do not overlap. Ranges that are not in the page cache are read past it.
std::vector<std::uint32_t> read_extents(const Source& source, std::span<const Extent> extents,
                                        Checksums checksums);

}  // namespace waypost
