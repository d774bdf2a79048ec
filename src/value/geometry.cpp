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
void copy_strided(const std::byte* from, std::size_t stride, std::byte* to, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(to + i * kWidth, from + i * stride * kWidth, kWidth);
  }
}

void copy_row(const std::byte* from, std::size_t stride, std::byte* to, std::size_t count,
              std::size_t width) {
  if (stride == 1) {
    std::memcpy(to, from, count * width);
    return;
  }
  switch (width) {
    case 1:
      return copy_strided<1>(from, stride, to, count);
    case 2:
      return copy_strided<2>(from, stride, to, count);
    case 4:
      return copy_strided<4>(from, stride, to, count);
    case 8:
      return copy_strided<8>(from, stride, to, count);
    default:
      return copy_strided<16>(from, stride, to, count);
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

void gather(const Tensor& tensor, std::uint64_t from, std::span<std::byte> into) {
  if (into.empty()) {
    return;
  }
  if (tensor.is_contiguous()) {
    std::memcpy(into.data(), tensor.data() + from, into.size());
    return;
  }
  const std::size_t width = item_size(tensor.dtype);
  const auto row_size = static_cast<std::uint64_t>(tensor.shape.back());
  const auto row_stride = static_cast<std::uint64_t>(tensor.strides.back());
  std::uint64_t element = from / width;
  while (!into.empty()) {
    std::uint64_t position = 0;
    std::uint64_t rest = element;
    for (std::size_t d = tensor.shape.size(); d-- > 0;) {
      const auto size = static_cast<std::uint64_t>(tensor.shape[d]);
      position += rest % size * static_cast<std::uint64_t>(tensor.strides[d]);
      rest /= size;
    }
    const std::uint64_t count = std::min(row_size - element % row_size, into.size() / width);
    copy_row(tensor.data() + position * width, row_stride, into.data(), count, width);
    into = into.subspan(count * width);
    element += count;
  }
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

Tensor tensor_of_bytes(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return Tensor::view(owner->data(), DType::UInt8, {static_cast<std::int64_t>(owner->size())},
                      owner);
}

}  // namespace waypost
