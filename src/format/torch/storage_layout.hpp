// Decides which tensors share a record, which is one stored storage, and how much of their memory
// the record takes. A placement says where in its record a tensor lies.
#pragma once

#include <span>
#include <unordered_set>
#include <vector>

#include "waypost/value.hpp"

namespace waypost {

struct Placement {
  std::size_t record = 0;
  std::int64_t offset = 0;  // In elements.
  bool repacked = false;    // Stored row-major, whatever its strides were.
};

struct StorageLayout {
  std::vector<Tensor> records;        // The values of each record, in order of first use.
  std::vector<Placement> placements;  // One for each tensor.
};

// Tensors of one dtype whose memory overlaps share a record, and so stay aliased, provided that
// the stretch which they cover is no larger than their sizes together. Otherwise each distinct
// view is repacked, so that a small view never brings a large storage along. A tensor that is in
// `unshared` has a record to itself.
StorageLayout lay_out(std::span<const Tensor* const> tensors,
                      const std::unordered_set<const Tensor*>& unshared);

// Each storage is one record, and each tensor lies in it where it does now.
StorageLayout lay_out_as_stored(std::span<const Tensor* const> tensors);

}  // namespace waypost
