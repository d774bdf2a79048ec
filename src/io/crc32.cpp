#include "io/crc32.hpp"

#include <libdeflate.h>
#include <zlib.h>

#include <array>

#include "value/messages.hpp"

// From 1.20 libdeflate multiplies 256 bits at a time, which is twice as fast. Debian 12 and
// Ubuntu 24.04 ship older versions, so for those the bulk of the work is done here.
#if defined(__x86_64__) && LIBDEFLATE_VERSION_MAJOR == 1 && LIBDEFLATE_VERSION_MINOR < 20
#define WAYPOST_WIDE_CRC
#include <immintrin.h>

#endif

namespace waypost {
namespace {

#ifdef WAYPOST_WIDE_CRC
constexpr std::size_t kLanes = 8;
constexpr std::size_t kRoundBytes = kLanes * sizeof(__m256i);

// x to the `power`, modulo the polynomial, with the bits reversed as zip has them.
constexpr long long power_of_x(std::size_t power) {
  std::uint32_t remainder = 0x80000000;
  for (std::size_t i = 0; i < power; ++i) {
    remainder = (remainder >> 1U) ^ ((remainder & 1U) != 0 ? 0xEDB88320 : 0);
  }
  return remainder;
}

// Folds whole rounds into a single one that has the same checksum, and finishes with that.
__attribute__((target("avx2,pclmul,vpclmulqdq"))) std::uint32_t wide_crc32(
    std::span<const std::byte> rounds, std::uint32_t crc) {
  constexpr long long kLow = power_of_x(8 * kRoundBytes + 31);
  constexpr long long kHigh = power_of_x(8 * kRoundBytes - 33);
  const __m256i shift = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  const auto* input = reinterpret_cast<const __m256i*>(rounds.data());
  __m256i lanes[kLanes];  // std::array would drop the vector type's attributes.
  for (std::size_t i = 0; i < kLanes; ++i) {
    lanes[i] = _mm256_loadu_si256(input + i);
  }
  lanes[0] ^= _mm256_set_epi64x(0, 0, 0, ~crc);
  for (std::size_t at = kLanes; at < rounds.size() / sizeof(__m256i); at += kLanes) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kLanes; ++i) {
      lanes[i] = _mm256_clmulepi64_epi128(lanes[i], shift, 0x00) ^
                 _mm256_clmulepi64_epi128(lanes[i], shift, 0x11) ^
                 _mm256_loadu_si256(input + at + i);
    }
  }
  std::array<std::byte, kRoundBytes> folded{};
  for (std::size_t i = 0; i < kLanes; ++i) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(folded.data()) + i, lanes[i]);
  }
  return libdeflate_crc32(~0U, folded.data(), folded.size());
}
#endif

}  // namespace

std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t crc) {
  // libdeflate picks its implementation on first use, without synchronizing.
  [[maybe_unused]] static const std::uint32_t chosen = libdeflate_crc32(0, "", 0);
#ifdef WAYPOST_WIDE_CRC
  static const bool wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
  if (wide && bytes.size() >= 8 * kRoundBytes) {
    const std::size_t size = bytes.size() / kRoundBytes * kRoundBytes;
    crc = wide_crc32(bytes.first(size), crc);
    bytes = bytes.subspan(size);
  }
#endif
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

std::uint32_t join_crc32(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes) {
  if (first == 0) {
    return second;  // The general case is linear in `first`, and this one is by far the commonest.
  }
  return static_cast<std::uint32_t>(
      ::crc32_combine(first, second, static_cast<z_off_t>(second_bytes)));
}

std::string crc_text(std::uint32_t crc) { return compose("{:08x}", crc); }

}  // namespace waypost
