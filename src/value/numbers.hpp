// The values of every dtype, to and from double.
#pragma once

#include <span>

#include "waypost/dtype.hpp"

namespace waypost {

inline bool is_complex(DType dtype) {
  return dtype >= DType::Complex32 && dtype <= DType::Complex128;
}

// Whether each element is one real floating-point number.
inline bool is_floating(DType dtype) {
  return (dtype >= DType::Float16 && dtype <= DType::Float64) ||
         (dtype >= DType::Float8E4M3FN && dtype <= DType::Float8E8M0FNU);
}

// Whether the elements are made of floating-point numbers, and so have a mean of their own type.
inline bool is_fractional(DType dtype) {
  return dtype >= DType::Float16 && dtype <= DType::Float4E2M1FNX2;
}

// Whether a sum of its numbers needs more range and precision than a double has.
inline bool is_double(DType dtype) { return dtype == DType::Float64 || dtype == DType::Complex128; }

inline std::size_t numbers_per_item(DType dtype) {
  return is_complex(dtype) || dtype == DType::Float4E2M1FNX2 ? 2 : 1;
}

// Decoding is exact below 2^53. Quantized and bit types give their stored integers.
void decode_numbers(DType dtype, const std::byte* from, std::span<double> into);

// `dtype` is fractional. Encoding rounds once, to nearest even, and overflows as torch does.
void encode_numbers(DType dtype, std::span<const double> from, std::byte* into);

// Turns the stored items of a conjugate or negative view into its values.
void resolve_signs(DType dtype, bool conjugated, bool negated, std::span<std::byte> items);

}  // namespace waypost
