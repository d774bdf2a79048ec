#include "io/crc32.hpp"

#include <libdeflate.h>
#include <zlib.h>

namespace waypost {

std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t crc) {
  // libdeflate picks its implementation on first use, without synchronizing.
  [[maybe_unused]] static const std::uint32_t chosen = libdeflate_crc32(0, "", 0);
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

std::uint32_t join_crc32(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes) {
  if (first == 0) {
    return second;  // The general case is linear in `first`, and this one is by far the commonest.
  }
  return static_cast<std::uint32_t>(
      ::crc32_combine(first, second, static_cast<z_off_t>(second_bytes)));
}

}  // namespace waypost
