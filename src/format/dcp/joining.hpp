// Joining puts together a tensor, or a block of one, whose values lie in several chunks.
#pragma once

#include <mutex>

#include "format/blob.hpp"
#include "format/dcp/metadata.hpp"

namespace waypost {

// Returns nothing if the boxes have no element in common.
std::optional<Box> intersection(const Box& a, const Box& b);
std::uint64_t volume(const Box& box);
// Measures a box on axes that are stretched at random, to test whether chunks tile a tensor. With
// `volume`, an overlap and a gap of the same size would cancel out. Here they do not.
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

// Gives the row-major bytes of `block`. The first read copies in the chunks, and throws
// DamagedError if `check` finds damage in one.
std::shared_ptr<Source> joined_source(Box block, DType dtype, std::vector<StoredChunk> chunks,
                                      bool check, std::shared_ptr<JoiningRoom> room);

}  // namespace waypost
