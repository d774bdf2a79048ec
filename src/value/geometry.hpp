// A tensor's geometry is its shape, strides and offset, which place its elements in its storage.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "waypost/value.hpp"

namespace waypost {

Tensor::Shape row_major_strides(const Tensor::Shape& shape);

// Counts the bytes from the first element to the end of the last. The geometry must be sound.
std::uint64_t span_bytes(const Tensor& tensor);

// Says what is wrong with the geometry for this storage, if anything.
// A tensor that passes can be measured without overflow.
std::optional<std::string> geometry_problem(const Tensor& tensor);

// A box is a rectangular block of elements, given as one Axis for each dimension.
struct Axis {
  std::uint64_t size;
  std::uint64_t from_step;  // Both steps are in bytes.
  std::uint64_t to_step;
};

// Copies a box of elements that are `width` bytes wide.
void copy_box(std::vector<Axis> axes, std::size_t width, const std::byte* from, std::byte* to);

// Splits the row-major elements from number `first` on, as many as fill `into`, into a few boxes.
// `visit` is given each box, its byte offset in the storage, and its place in `into`.
using BoxVisit = std::function<void(std::vector<Axis>&, std::uint64_t, std::byte*)>;
void for_each_box(const Tensor& tensor, std::uint64_t first, std::span<std::byte> into,
                  const BoxVisit& visit);

// Copies bytes `from` onward of the row-major values. `from` and the size are whole elements.
void gather(const Tensor& tensor, std::uint64_t from, std::span<std::byte> into);

// The memory is on the host, uninitialized, and aligned for any vector instruction.
std::shared_ptr<Storage> allocate_storage(std::uint64_t size_bytes);

// Views a stretch of a storage as one row. `offset` is in elements.
Tensor flat_view(std::shared_ptr<Storage> storage, DType dtype, std::uint64_t size_bytes,
                 std::int64_t offset = 0);
inline Tensor whole_storage(const std::shared_ptr<Storage>& storage, DType dtype) {
  return flat_view(storage, dtype, storage->size_bytes);
}

// Makes a one-dimensional uint8 tensor that owns `bytes`.
Tensor tensor_of_bytes(std::string bytes);

}  // namespace waypost
