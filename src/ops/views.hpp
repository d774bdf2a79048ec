// Reading the elements of a tensor in a file, whatever its strides.
#pragma once

#include <tuple>
#include <vector>

#include "ops/input.hpp"

namespace waypost {

// How many elements are worked on at once. Fewer would make the reads of a transposed tensor short.
inline constexpr std::uint64_t kBatchItems = 1U << 20U;

// Two tensors are tied if they are the same view of the same storage. Their keys are then equal.
using ViewKey =
    std::tuple<const Storage*, DType, bool, bool, std::int64_t, Tensor::Shape, Tensor::Shape>;

inline ViewKey view_key(const Tensor& t) {
  return {t.storage.get(), t.dtype, t.conjugated, t.negated, t.offset, t.shape, t.strides};
}

// Reads the row-major elements from number `first` on, with their signs resolved.
void read_elements(Input& input, const Tensor& tensor, std::uint64_t first,
                   std::span<std::byte> into);

// Shrinks to 1 each dimension along which all the tensors, which have one shape, repeat. Returns
// how many elements each remaining one stands for.
std::uint64_t drop_repeats(std::span<Tensor* const> tensors);

// Rearranges the dimensions of tensors of one shape alike, so that the first is read in order.
void order_as_stored(std::span<Tensor* const> tensors);

}  // namespace waypost
