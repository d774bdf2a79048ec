// How a tensor's elements lie in its storage.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "waypost/value.hpp"

namespace waypost {

Tensor::Shape row_major_strides(const Tensor::Shape& shape);

// Bytes from the first element to the end of the last; 0 if empty. The geometry must be sound.
std::uint64_t span_bytes(const Tensor& tensor);

// What is wrong with the shape, strides and offset for this storage, if anything.
// A tensor that passes can be measured without overflow.
std::optional<std::string> geometry_problem(const Tensor& tensor);

// Copies bytes `from` onward of the row-major values. `from` and the size are whole elements.
void gather(const Tensor& tensor, std::uint64_t from, std::span<std::byte> into);

// Uninitialized host memory, aligned for any vector instruction.
std::shared_ptr<Storage> allocate_storage(std::uint64_t size_bytes);

// A one-dimensional uint8 tensor that owns `bytes`.
Tensor tensor_of_bytes(std::string bytes);

}  // namespace waypost
