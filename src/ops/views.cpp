#include "ops/views.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "value/numbers.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kMostReadBytes = 1U << 20U;
constexpr std::uint64_t kFreeBytes = 8U << 10U;  // Cheaper to read than to skip with another call.

// Steps are in bytes.
struct Axis {
  std::uint64_t size;
  std::uint64_t stored_step;
  std::uint64_t output_step;
};

template <std::size_t kWidth>
void scatter(std::span<const Axis> axes, const std::byte* from, std::byte* to) {
  if (axes.empty()) {
    std::memcpy(to, from, kWidth);
    return;
  }
  const Axis axis = axes.front();
  for (std::uint64_t i = 0; i < axis.size; ++i) {
    if (axes.size() == 1) {
      std::memcpy(to + i * axis.output_step, from + i * axis.stored_step, kWidth);
    } else {
      scatter<kWidth>(axes.subspan(1), from + i * axis.stored_step, to + i * axis.output_step);
    }
  }
}

// Halves a box of elements until each piece lies close enough together to be read at once.
class BoxReader {
 public:
  BoxReader(Input& input, const Tensor& tensor)
      : input_(input), storage_(*tensor.storage), width_(item_size(tensor.dtype)) {}

  void read(std::span<Axis> axes, std::uint64_t offset, std::byte* to) {
    std::uint64_t span = width_;
    std::uint64_t wanted = width_;
    Axis* widest = nullptr;
    for (Axis& axis : axes) {
      span += (axis.size - 1) * axis.stored_step;
      wanted *= axis.size;
      if (axis.size > 1 && (widest == nullptr || axis.stored_step > widest->stored_step)) {
        widest = &axis;
      }
    }
    if (widest == nullptr || span <= std::min(kMostReadBytes, 4 * wanted + kFreeBytes)) {
      return read_at_once(axes, offset, span, to);
    }
    const std::uint64_t size = widest->size;
    const std::uint64_t half = size / 2;
    widest->size = half;
    read(axes, offset, to);
    widest->size = size - half;
    read(axes, offset + half * widest->stored_step, to + half * widest->output_step);
    widest->size = size;
  }

 private:
  void read_at_once(std::span<const Axis> axes, std::uint64_t offset, std::uint64_t span,
                    std::byte* to) {
    scratch_.resize(std::max(scratch_.size(), span));
    input_.read(storage_, offset, std::span(scratch_).first(span));
    long_axes_.clear();
    std::copy_if(axes.begin(), axes.end(), std::back_inserter(long_axes_),
                 [](const Axis& axis) { return axis.size > 1; });
    const auto copy = width_ == 1   ? scatter<1>
                      : width_ == 2 ? scatter<2>
                      : width_ == 4 ? scatter<4>
                      : width_ == 8 ? scatter<8>
                                    : scatter<16>;
    copy(long_axes_, scratch_.data(), to);
  }

  Input& input_;
  const Storage& storage_;
  std::size_t width_;
  std::vector<std::byte> scratch_;
  std::vector<Axis> long_axes_;
};

// A row-major range is a few boxes: part of a row, whole rows, whole planes, and down again.
void read_strided(Input& input, const Tensor& tensor, std::uint64_t first,
                  std::span<std::byte> into) {
  const std::size_t width = item_size(tensor.dtype);
  BoxReader boxes(input, tensor);
  std::vector<Axis> axes(tensor.shape.size());
  while (!into.empty()) {
    std::uint64_t offset = static_cast<std::uint64_t>(tensor.offset) * width;
    std::uint64_t rest = first;
    std::uint64_t box_bytes = width;
    bool whole = true;
    for (std::size_t d = axes.size(); d-- > 0;) {
      const auto size = static_cast<std::uint64_t>(tensor.shape[d]);
      const std::uint64_t step = static_cast<std::uint64_t>(tensor.strides[d]) * width;
      const std::uint64_t index = rest % size;
      axes[d] = {whole ? std::min(size - index, into.size() / box_bytes) : 1, step, box_bytes};
      whole = whole && axes[d].size == size;
      box_bytes *= axes[d].size;
      offset += index * step;
      rest /= size;
    }
    boxes.read(axes, offset, into.data());
    into = into.subspan(box_bytes);
    first += box_bytes / width;
  }
}

}  // namespace

Tensor whole_storage(const std::shared_ptr<Storage>& storage, DType dtype) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.storage = storage;
  tensor.shape = {static_cast<std::int64_t>(storage->size_bytes / item_size(dtype))};
  tensor.strides = {1};
  return tensor;
}

void read_elements(Input& input, const Tensor& tensor, std::uint64_t first,
                   std::span<std::byte> into) {
  if (into.empty()) {
    return;
  }
  if (tensor.is_contiguous()) {
    const std::uint64_t start = static_cast<std::uint64_t>(tensor.offset) + first;
    input.read(*tensor.storage, start * item_size(tensor.dtype), into);
  } else {
    read_strided(input, tensor, first, into);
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
