// A tensor, or a block of one, whose values lie in several chunks.
#pragma once

#include <mutex>

#include "format/blob.hpp"
#include "format/dcp/metadata.hpp"

namespace waypost {

// Nothing if they have no element in common.
std::optional<Box> intersection(const Box& a, const Box& b);
std::uint64_t volume(const Box& box);
// Its volume on axes that are stretched at random. That of boxes which tile another adds up to the
// other's; an overlap and a gap of one size do not cancel out, as they do in `volume`.
std::uint64_t scrambled_volume(const Box& box);

struct StoredChunk {
  Box box;
  Tensor tensor;
  Blob blob;  // That of the tensor's storage.
};

// Holds the block that was last joined, so that a folder of any size needs room for only one.
struct JoiningRoom {
  std::mutex mutex;
  const Source* occupant = nullptr;
  std::shared_ptr<const std::vector<std::byte>> bytes;
};

// The row-major bytes of `block`. The first read takes in the chunks, and throws DamagedError if
// `check` finds damage in one.
std::shared_ptr<Source> joined_source(Box block, DType dtype, std::vector<StoredChunk> chunks,
                                      bool check, std::shared_ptr<JoiningRoom> room);

}  // namespace waypost
