// What the reader and the writer of safetensors files share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "format/version.hpp"
#include "waypost/value.hpp"

namespace waypost {

inline constexpr std::uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;  // The stock library's.
inline constexpr const char* kMetadataKey = "__metadata__";

// Waypost adds these keys to the metadata. The checksums and the traits list the tensors in order
// of name, so that they hold if another tool rearranges the file.
inline constexpr std::string_view kOwnPrefix = "waypost.";
inline constexpr const char* kVersionKey = "waypost.version";
inline constexpr const char* kCrcsKey = "waypost.crc32";  // 8 hex digits for each.
// Commas separate the tensors' traits: "n" for a NumPy array, and the position of a tied tensor.
inline constexpr const char* kTraitsKey = "waypost.traits";
inline constexpr const char* kDigestKey = "waypost.digest";

struct SafetensorsEntry {
  std::string name;
  DType dtype = DType::UInt8;
  Tensor::Shape shape;
  std::uint64_t offset = 0;  // From the start of the data.
  std::uint64_t size = 0;
};

// Returns the positions in `entries`, in order of name.
std::vector<std::size_t> order_by_name(const std::vector<SafetensorsEntry>& entries);

// Returns null if all the names differ.
const std::string* repeated_name(const std::vector<SafetensorsEntry>& entries,
                                 const std::vector<std::size_t>& by_name);

// The digest is a checksum of the names, dtypes and shapes, and of `metadata`.
std::string safetensors_digest(const std::vector<SafetensorsEntry>& entries,
                               std::initializer_list<std::string_view> metadata);

}  // namespace waypost
