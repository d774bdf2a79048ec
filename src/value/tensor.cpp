#include <cstring>
#include <limits>

#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"

namespace waypost {

Tensor Tensor::view(void* data, DType dtype, Shape shape, std::shared_ptr<void> owner) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.strides = row_major_strides(shape);
  tensor.shape = std::move(shape);
  tensor.storage = std::make_shared<Storage>(
      Storage{static_cast<std::byte*>(data), std::numeric_limits<std::uint64_t>::max(), "cpu", {}});
  if (const auto problem = geometry_problem(tensor)) {
    fail<UsageError>("the tensor {}", *problem);
  }
  tensor.storage->size_bytes = span_bytes(tensor);
  tensor.storage->owner = std::move(owner);
  return tensor;
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor = view(nullptr, dtype, std::move(shape));
  tensor.storage = allocate_storage(tensor.storage->size_bytes);
  std::memset(tensor.storage->data, 0, tensor.storage->size_bytes);
  return tensor;
}

std::uint64_t Tensor::element_count() const {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape) {
    count *= static_cast<std::uint64_t>(size);
  }
  return count;
}

bool Tensor::is_contiguous() const {
  std::int64_t expected = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    if (shape[d] != 1 && strides[d] != expected) {
      return element_count() == 0;
    }
    expected *= shape[d];
  }
  return true;
}

std::byte* Tensor::data() const {
  if (!storage || storage->data == nullptr) {
    return nullptr;
  }
  // An empty tensor's offset may lie anywhere.
  const std::uint64_t skipped = element_count() == 0 ? 0 : static_cast<std::uint64_t>(offset);
  return storage->data + skipped / values_per_item(dtype) * item_size(dtype);
}

Tensor Tensor::clone() const {
  Tensor copy = *this;
  const bool packed = values_per_item(dtype) > 1;  // Cannot be rearranged by whole items.
  copy.storage = allocate_storage(packed ? span_bytes(*this) : size_bytes());
  copy.storage->device = storage->device;
  copy.offset = 0;
  if (packed) {
    std::memcpy(copy.storage->data, data(), copy.storage->size_bytes);
  } else {
    copy.strides = row_major_strides(shape);
    gather(*this, 0, {copy.storage->data, copy.storage->size_bytes});
  }
  return copy;
}

void Tensor::expect_elements(std::size_t width) const {
  if (width != item_size(dtype) || values_per_item(dtype) > 1) {
    fail<MismatchError>("the elements are {}, not {} bytes wide", dtype_name(dtype), width);
  }
  if (!is_contiguous()) {
    fail<MismatchError>("the tensor is not contiguous; call clone() first");
  }
}

}  // namespace waypost
