// The element types of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace waypost {

enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  UInt64,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  BComplex32,
  Complex64,
  Complex128,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  Float8E5M3FNU,
  Float8E8M0FNU,
  Float4E2M1FNX2,
  Bits8,
  Bits16,
  Bits1x8,
  Bits2x4,
  Bits4x2,
  QInt8,
  QUInt8,
  QInt32,
  QUInt4x2,
  QUInt2x4,
};

// Bytes per element.
std::size_t item_size(DType dtype);

// The name that torch uses, such as "float32".
std::string_view dtype_name(DType dtype);
std::optional<DType> dtype_from_name(std::string_view name);

}  // namespace waypost
