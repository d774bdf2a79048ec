// What differs between two checkpoints.
#pragma once

#include "ops/measures.hpp"

namespace waypost {

struct Change {
  std::string key;
  std::optional<std::string> before;   // A description, or nothing if the key was added.
  std::optional<std::string> after;    // Nothing if it was removed.
  std::optional<Distance> distance{};  // For tensors whose values can be compared.
  std::uint64_t elements = 0;
  std::optional<DType> dtype{};  // For two tensors: that of the first.
};

struct Difference {
  std::vector<Change> changes;  // In the order of the first file, and then what was added.
  std::size_t same = 0;         // Entries.
};

// Whether 0.0 and -0.0 count as equal. NaN always equals NaN.
enum class Zeros : std::uint8_t { Equal, Signed };

// Pairs entries by their dotted names, so a nested file equals its flattened form. Strides, devices
// and the order of keys do not count. Throws DamagedError if a compared tensor fails its checksum.
Difference compare_files(FileSystem& fs, const Path& before, const Path& after,
                         const std::optional<std::string>& key, Zeros zeros = Zeros::Equal);

}  // namespace waypost
