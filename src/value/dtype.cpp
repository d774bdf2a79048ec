#include <array>

#include "value/dtype_table.hpp"

namespace waypost {

std::span<const DTypeInfo> dtype_table() {
  static constexpr auto kTable = std::to_array<DTypeInfo>({
      {DType::Bool, "bool", 1, "BoolStorage", "BOOL"},
      {DType::UInt8, "uint8", 1, "ByteStorage", "U8"},
      {DType::Int8, "int8", 1, "CharStorage", "I8"},
      {DType::UInt16, "uint16", 2, "", "U16"},
      {DType::Int16, "int16", 2, "ShortStorage", "I16"},
      {DType::UInt32, "uint32", 4, "", "U32"},
      {DType::Int32, "int32", 4, "IntStorage", "I32"},
      {DType::UInt64, "uint64", 8, "", "U64"},
      {DType::Int64, "int64", 8, "LongStorage", "I64"},
      {DType::Float16, "float16", 2, "HalfStorage", "F16"},
      {DType::BFloat16, "bfloat16", 2, "BFloat16Storage", "BF16"},
      {DType::Float32, "float32", 4, "FloatStorage", "F32"},
      {DType::Float64, "float64", 8, "DoubleStorage", "F64"},
      {DType::Complex32, "complex32", 4, "", ""},
      {DType::BComplex32, "bcomplex32", 4, "", ""},
      {DType::Complex64, "complex64", 8, "ComplexFloatStorage", "C64"},
      {DType::Complex128, "complex128", 16, "ComplexDoubleStorage", ""},
      {DType::Float8E4M3FN, "float8_e4m3fn", 1, "", "F8_E4M3"},
      {DType::Float8E4M3FNUZ, "float8_e4m3fnuz", 1, "", "F8_E4M3FNUZ"},
      {DType::Float8E5M2, "float8_e5m2", 1, "", "F8_E5M2"},
      {DType::Float8E5M2FNUZ, "float8_e5m2fnuz", 1, "", "F8_E5M2FNUZ"},
      {DType::Float8E5M3FNU, "float8_e5m3fnu", 1, "", ""},
      {DType::Float8E8M0FNU, "float8_e8m0fnu", 1, "", "F8_E8M0"},
      {DType::Float4E2M1FNX2, "float4_e2m1fn_x2", 1, "", "F4"},
      {DType::Bits8, "bits8", 1, "", ""},
      {DType::Bits16, "bits16", 2, "", ""},
      {DType::Bits1x8, "bits1x8", 1, "", ""},
      {DType::Bits2x4, "bits2x4", 1, "", ""},
      {DType::Bits4x2, "bits4x2", 1, "", ""},
      {DType::QInt8, "qint8", 1, "QInt8Storage", ""},
      {DType::QUInt8, "quint8", 1, "QUInt8Storage", ""},
      {DType::QInt32, "qint32", 4, "QInt32Storage", ""},
      {DType::QUInt4x2, "quint4x2", 1, "QUInt4x2Storage", ""},
      {DType::QUInt2x4, "quint2x4", 1, "QUInt2x4Storage", ""},
  });
  return kTable;
}

std::size_t item_size(DType dtype) { return dtype_info(dtype).item_size; }

std::string_view dtype_name(DType dtype) { return dtype_info(dtype).name; }

std::optional<DType> dtype_from_name(std::string_view name) {
  for (const DTypeInfo& info : dtype_table()) {
    if (info.name == name) {
      return info.dtype;
    }
  }
  return std::nullopt;
}

}  // namespace waypost
