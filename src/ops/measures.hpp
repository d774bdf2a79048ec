// Passes over the values of tensors: the statistics of one, and the distance between two.
#pragma once

#include <limits>

#include "ops/views.hpp"

namespace waypost {

// Quantized tensors count by their real values, and complex ones by their magnitudes.
struct Statistics {
  // Of the finite values, and NaN if there are none.
  double min = std::numeric_limits<double>::quiet_NaN();
  double max = min;
  double mean = min;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
};

// NaN equals NaN here, and the two zeros are equal.
struct Distance {
  std::uint64_t changed = 0;        // Elements.
  double largest = 0;               // Not finite if a changed value is not.
  double relative = 0;              // The norm of the change over that of the first tensor.
  std::uint64_t flipped_zeros = 0;  // Zeros of another sign, which `changed` does not count.
};

// These count the bytes that a pass goes through. A dimension of stride 0 is not expanded.
std::uint64_t pass_bytes(const Tensor& tensor);
std::uint64_t pass_bytes(const Tensor& a, const Tensor& b);

// Returns nothing for bit types and packed quantized types, whose items are not numbers.
std::optional<Statistics> measure(Input& input, const Tensor& tensor);

// Whether `measure_distance` takes these two.
bool are_comparable(const Tensor& a, const Tensor& b);
Distance measure_distance(Input& first, const Tensor& a, Input& second, const Tensor& b);

}  // namespace waypost
