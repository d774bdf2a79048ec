#include "value/nan.hpp"

#include <cstdint>
#include <cstring>

namespace waypost {
namespace {

// A number is NaN if `(bits & mask) ^ flip`, taken as a signed integer, lies above `limit`. For
// most dtypes the mask drops the sign, and the limit is infinity.
template <class Bits>
struct NanTest {
  Bits mask;
  Bits limit;
  Bits flip = 0;
};

template <class Bits, std::size_t kVectorBytes>
[[gnu::always_inline]] inline bool any_passes(NanTest<Bits> test,
                                              std::span<const std::byte> items) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = Bits;
  Vector found{};
  std::size_t at = 0;
  for (; at + kVectorBytes <= items.size(); at += kVectorBytes) {
    Vector bits;
    std::memcpy(&bits, items.data() + at, kVectorBytes);
    found |= ((bits & test.mask) ^ test.flip) > test.limit;
  }
  bool any = false;
  for (std::size_t lane = 0; lane < kVectorBytes / sizeof(Bits); ++lane) {
    any = any || found[lane] != 0;
  }
  for (; at + sizeof(Bits) <= items.size(); at += sizeof(Bits)) {
    Bits bits;
    std::memcpy(&bits, items.data() + at, sizeof(Bits));
    any = any || ((bits & test.mask) ^ test.flip) > test.limit;
  }
  return any;
}

#ifdef __x86_64__
template <class Bits>
[[gnu::target("avx2")]] bool any_passes_with_avx2(NanTest<Bits> test,
                                                  std::span<const std::byte> items) {
  return any_passes<Bits, 32>(test, items);
}
#endif

template <class Bits>
bool holds(NanTest<Bits> test, std::span<const std::byte> items) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return any_passes_with_avx2(test, items);
  }
#endif
  return any_passes<Bits, 16>(test, items);  // SSE2 or NEON, which every such processor has.
}

// For a dtype in which one bit pattern alone is NaN.
NanTest<std::int8_t> only_pattern(int nan) {
  return {-1, 0x7E, static_cast<std::int8_t>(nan ^ 0x7F)};
}

}  // namespace

bool holds_nan(DType dtype, std::span<const std::byte> items) {
  switch (dtype) {
    case DType::Float16:
    case DType::Complex32:
      return holds<std::int16_t>({0x7FFF, 0x7C00}, items);
    case DType::BFloat16:
    case DType::BComplex32:
      return holds<std::int16_t>({0x7FFF, 0x7F80}, items);
    case DType::Float32:
    case DType::Complex64:
      return holds<std::int32_t>({INT32_MAX, 0x7F800000}, items);
    case DType::Float64:
    case DType::Complex128:
      return holds<std::int64_t>({INT64_MAX, 0x7FF0000000000000}, items);
    case DType::Float8E4M3FN:
      return holds<std::int8_t>({0x7F, 0x7E}, items);
    case DType::Float8E5M2:
      return holds<std::int8_t>({0x7F, 0x7C}, items);
    case DType::Float8E4M3FNUZ:
    case DType::Float8E5M2FNUZ:
      return holds(only_pattern(0x80), items);
    case DType::Float8E5M3FNU:
    case DType::Float8E8M0FNU:
      return holds(only_pattern(0xFF), items);
    default:
      return false;
  }
}

}  // namespace waypost
