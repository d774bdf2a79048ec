#include "ops/views.hpp"

#include <algorithm>
#include <numeric>

#include "value/geometry.hpp"
#include "value/numbers.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kMostReadBytes = 1U << 20U;
constexpr std::uint64_t kFreeBytes = 8U << 10U;  // Cheaper to read than to skip with another call.

// Halves a box of elements until each piece lies close enough together to be read at once.
void read_box(Input& input, const Tensor& tensor, std::vector<Axis>& axes, std::uint64_t offset,
              std::byte* to, std::vector<std::byte>& scratch) {
  const std::size_t width = item_size(tensor.dtype);
  std::uint64_t span = width;
  std::uint64_t wanted = width;
  Axis* widest = nullptr;
  for (Axis& axis : axes) {
    span += (axis.size - 1) * axis.from_step;
    wanted *= axis.size;
    if (axis.size > 1 && (widest == nullptr || axis.from_step > widest->from_step)) {
      widest = &axis;
    }
  }
  if (widest == nullptr || span <= std::min(kMostReadBytes, 4 * wanted + kFreeBytes)) {
    scratch.resize(std::max(scratch.size(), span));
    input.read(*tensor.storage, offset, std::span(scratch).first(span));
    return copy_box(axes, width, scratch.data(), to);
  }
  const std::uint64_t size = widest->size;
  const std::uint64_t half = size / 2;
  widest->size = half;
  read_box(input, tensor, axes, offset, to, scratch);
  widest->size = size - half;
  read_box(input, tensor, axes, offset + half * widest->from_step, to + half * widest->to_step,
           scratch);
  widest->size = size;
}

}  // namespace

void read_elements(Input& input, const Tensor& tensor, std::uint64_t first,
                   std::span<std::byte> into) {
  if (into.empty()) {
    return;
  }
  if (tensor.is_contiguous()) {
    const std::uint64_t start = static_cast<std::uint64_t>(tensor.offset) + first;
    input.read(*tensor.storage, start * item_size(tensor.dtype), into);
  } else {
    std::vector<std::byte> scratch;
    for_each_box(tensor, first, into, [&](auto& axes, std::uint64_t offset, std::byte* to) {
      read_box(input, tensor, axes, offset, to, scratch);
    });
  }
  resolve_signs(tensor.dtype, tensor.conjugated, tensor.negated, into);
}

std::uint64_t drop_repeats(std::span<Tensor* const> tensors) {
  std::uint64_t repeats = 1;
  for (std::size_t d = 0; d < tensors.front()->shape.size(); ++d) {
    const auto repeats_here = [&](const Tensor* t) {
      return t->shape[d] > 1 && t->strides[d] == 0;
    };
    if (std::all_of(tensors.begin(), tensors.end(), repeats_here)) {
      repeats *= static_cast<std::uint64_t>(tensors.front()->shape[d]);
      for (Tensor* tensor : tensors) {
        tensor->shape[d] = 1;
      }
    }
  }
  return repeats;
}

void order_as_stored(std::span<Tensor* const> tensors) {
  const Tensor::Shape leading = tensors.front()->strides;
  std::vector<std::size_t> order(leading.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](std::size_t a, std::size_t b) { return leading[a] > leading[b]; });
  for (Tensor* tensor : tensors) {
    const Tensor::Shape shape = tensor->shape;
    const Tensor::Shape strides = tensor->strides;
    for (std::size_t d = 0; d < order.size(); ++d) {
      tensor->shape[d] = shape[order[d]];
      tensor->strides[d] = strides[order[d]];
    }
  }
}

}  // namespace waypost
