#include "value/geometry.hpp"

#include <algorithm>
#include <cstring>
#include <new>

#include "value/dtype_table.hpp"
#include "value/limits.hpp"

namespace waypost {
namespace {

bool is_empty(const Tensor& tensor) {
  return std::find(tensor.shape.begin(), tensor.shape.end(), 0) != tensor.shape.end();
}

std::uint64_t items_to_bytes(std::uint64_t count, DType dtype) {
  const std::uint64_t packed = values_per_item(dtype);
  return (count + packed - 1) / packed * item_size(dtype);
}

template <std::size_t kWidth>
void copy_axes(std::span<const Axis> axes, const std::byte* from, std::byte* to) {
  const auto [size, from_step, to_step] = axes.front();
  if (axes.size() > 1) {
    for (std::uint64_t i = 0; i < size; ++i) {
      copy_axes<kWidth>(axes.subspan(1), from + i * from_step, to + i * to_step);
    }
  } else if (from_step == kWidth && to_step == kWidth) {
    std::memcpy(to, from, size * kWidth);
  } else {
    for (std::uint64_t i = 0; i < size; ++i) {
      std::memcpy(to + i * to_step, from + i * from_step, kWidth);
    }
  }
}

}  // namespace

Tensor::Shape row_major_strides(const Tensor::Shape& shape) {
  Tensor::Shape strides(shape.size());
  std::uint64_t stride = 1;  // Unsigned, as the shape may not have been checked yet.
  for (std::size_t d = shape.size(); d-- > 0;) {
    strides[d] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[d], 1));
  }
  return strides;
}

std::uint64_t span_bytes(const Tensor& tensor) {
  if (is_empty(tensor)) {
    return 0;
  }
  std::int64_t last = 0;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    last += (tensor.shape[d] - 1) * tensor.strides[d];
  }
  return items_to_bytes(static_cast<std::uint64_t>(last) + 1, tensor.dtype);
}

std::optional<std::string> geometry_problem(const Tensor& tensor) {
  if (!tensor.storage || tensor.shape.size() != tensor.strides.size()) {
    return "has no storage, or not one stride for each dimension";
  }
  if (tensor.shape.size() > kMaxDimensions) {
    return "has more than " + std::to_string(kMaxDimensions) + " dimensions";
  }
  constexpr std::int64_t kLargest = std::int64_t{1} << 58;  // Still fits when counted in bytes.
  std::int64_t count = 1;
  std::int64_t last = tensor.offset;
  bool wild = last < 0 || last > kLargest;
  for (std::size_t d = 0; d < tensor.shape.size() && !wild; ++d) {
    const std::int64_t size = std::max<std::int64_t>(tensor.shape[d], 1);
    std::int64_t reach = 0;
    wild = tensor.shape[d] < 0 || tensor.strides[d] < 0 ||
           __builtin_mul_overflow(count, size, &count) ||
           __builtin_mul_overflow(size - 1, tensor.strides[d], &reach) ||
           __builtin_add_overflow(last, reach, &last) || count > kLargest || last > kLargest;
  }
  if (wild) {
    return "has a negative or impossibly large size, stride or offset";
  }
  const std::uint64_t end = items_to_bytes(static_cast<std::uint64_t>(last) + 1, tensor.dtype);
  if (!is_empty(tensor) && end > tensor.storage->size_bytes) {
    return "reaches past the end of its storage";
  }
  return std::nullopt;
}

void copy_box(std::vector<Axis> axes, std::size_t width, const std::byte* from, std::byte* to) {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  if (axes.empty()) {
    axes.push_back({1, width, width});
  }
  const auto copy = width == 1   ? copy_axes<1>
                    : width == 2 ? copy_axes<2>
                    : width == 4 ? copy_axes<4>
                    : width == 8 ? copy_axes<8>
                                 : copy_axes<16>;
  copy(axes, from, to);
}

// The boxes are part of a row, whole rows, whole planes, and so on up and down again.
void for_each_box(const Tensor& tensor, std::uint64_t first, std::span<std::byte> into,
                  const BoxVisit& visit) {
  const std::size_t width = item_size(tensor.dtype);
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
    visit(axes, offset, into.data());
    into = into.subspan(box_bytes);
    first += box_bytes / width;
  }
}

void gather(const Tensor& tensor, std::uint64_t from, std::span<std::byte> into) {
  if (into.empty()) {
    return;
  }
  if (tensor.is_contiguous()) {
    std::memcpy(into.data(), tensor.data() + from, into.size());
    return;
  }
  const std::size_t width = item_size(tensor.dtype);
  for_each_box(tensor, from / width, into, [&](auto& axes, std::uint64_t offset, std::byte* to) {
    copy_box(axes, width, tensor.storage->data + offset, to);
  });
}

std::shared_ptr<Storage> allocate_storage(std::uint64_t size_bytes) {
  static constexpr std::align_val_t kAlignment{64};
  auto storage = std::make_shared<Storage>();
  storage->owner.reset(::operator new(size_bytes, kAlignment),
                       [](void* memory) { ::operator delete(memory, kAlignment); });
  storage->data = static_cast<std::byte*>(storage->owner.get());
  storage->size_bytes = size_bytes;
  return storage;
}

Tensor flat_view(std::shared_ptr<Storage> storage, DType dtype, std::uint64_t size_bytes,
                 std::int64_t offset) {
  Tensor view;
  view.dtype = dtype;
  view.storage = std::move(storage);
  view.offset = offset;
  view.shape = {static_cast<std::int64_t>(size_bytes / item_size(dtype))};
  view.strides = {1};
  return view;
}

Tensor tensor_of_bytes(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return Tensor::view(owner->data(), DType::UInt8, {static_cast<std::int64_t>(owner->size())},
                      owner);
}

}  // namespace waypost
