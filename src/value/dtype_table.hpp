// What the formats need to know about each dtype.
#pragma once

#include <span>
#include <string_view>

#include "waypost/dtype.hpp"

namespace waypost {

struct DTypeInfo {
  DType dtype;
  std::string_view name;
  std::size_t item_size;
  std::string_view storage_class;     // In module `torch`. Empty if torch stores it untyped.
  std::string_view safetensors_name;  // Empty if that format lacks it.
};

// The table is in the order of the enumeration.
std::span<const DTypeInfo> dtype_table();

inline const DTypeInfo& dtype_info(DType dtype) {
  return dtype_table()[static_cast<std::size_t>(dtype)];
}

inline bool is_quantized(DType dtype) { return dtype >= DType::QInt8 && dtype <= DType::QUInt2x4; }

// An item is the unit of storage. Only the packed quantized types put several values in one.
inline std::uint64_t values_per_item(DType dtype) {
  return dtype == DType::QUInt4x2 ? 2 : dtype == DType::QUInt2x4 ? 4 : 1;
}

}  // namespace waypost
