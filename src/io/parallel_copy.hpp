// Copying between buffers with all processors.
#pragma once

#include <cstddef>
#include <span>

namespace waypost {

struct Copy {
  std::span<std::byte> into;
  const std::byte* from;
};

// The copy cannot be interrupted, so the caller never sees part of it done.
void parallel_copy(std::span<const Copy> copies);

}  // namespace waypost
