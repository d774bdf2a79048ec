// CRC-32, as zip uses it. The vector instructions are chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace waypost {

// A slice of this size can be checksummed while it is still in the processor's L2 cache.
inline constexpr std::uint64_t kCacheSliceBytes = 256U << 10U;

// Continues from `crc`, the checksum of the bytes before.
std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t crc = 0);

// Gives the checksum of two runs of bytes, one after the other, from the checksum of each.
std::uint32_t join_crc32(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes);

// A checksum is written as text in lower-case hex.
inline constexpr std::size_t kCrcTextBytes = 8;
std::string crc_text(std::uint32_t crc);

}  // namespace waypost
