#include "format/dcp/joining.hpp"

#include <algorithm>
#include <cstring>

#include "value/geometry.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

class JoinedSource final : public Source {
 public:
  JoinedSource(Box block, DType dtype, std::vector<StoredChunk> chunks, bool check,
               std::shared_ptr<JoiningRoom> room)
      : block_(std::move(block)),
        width_(item_size(dtype)),
        chunks_(std::move(chunks)),
        check_(check),
        room_(std::move(room)) {}

  std::uint64_t size() const override { return volume(block_) * width_; }

  void read(std::uint64_t offset, std::span<std::byte> into, Cache /*cache*/) const override {
    if (!into.empty() && offset < size()) {
      const auto bytes = joined();
      std::memcpy(into.data(), bytes->data() + offset, std::min(into.size(), size() - offset));
    }
  }

 private:
  std::shared_ptr<const std::vector<std::byte>> joined() const {
    const std::lock_guard lock(room_->mutex);
    if (room_->occupant != this) {
      room_->occupant = nullptr;
      room_->bytes.reset();
      const auto bytes = std::make_shared<std::vector<std::byte>>(size());
      for (const StoredChunk& chunk : chunks_) {
        copy_chunk(chunk, bytes->data());
      }
      room_->bytes = bytes;
      room_->occupant = this;
    }
    return room_->bytes;
  }

  void copy_chunk(const StoredChunk& chunk, std::byte* into) const {
    const auto common = intersection(block_, chunk.box);
    if (!common) {
      return;
    }
    const auto stored = allocate_storage(chunk.blob.size);
    const BlobRead read{&chunk.blob, stored->data};
    if (!read_blobs({&read, 1}, check_).empty()) {
      fail<DamagedError>("record {} does not match its checksum", quote(chunk.blob.name));
    }
    const Tensor::Shape strides = row_major_strides(block_.sizes);
    const auto bytes = [&](std::int64_t items) {
      return static_cast<std::uint64_t>(items) * width_;
    };
    const std::byte* from = stored->data + bytes(chunk.tensor.offset);
    std::vector<Axis> axes;
    for (std::size_t d = 0; d < strides.size(); ++d) {
      from += bytes((common->offsets[d] - chunk.box.offsets[d]) * chunk.tensor.strides[d]);
      into += bytes((common->offsets[d] - block_.offsets[d]) * strides[d]);
      axes.push_back({static_cast<std::uint64_t>(common->sizes[d]), bytes(chunk.tensor.strides[d]),
                      bytes(strides[d])});
    }
    copy_box(std::move(axes), width_, from, into);
  }

  Box block_;
  std::uint64_t width_;
  std::vector<StoredChunk> chunks_;
  bool check_;
  std::shared_ptr<JoiningRoom> room_;
};

// SplitMix64's output function.
std::uint64_t scrambled(std::size_t axis, std::int64_t position) {
  std::uint64_t bits = static_cast<std::uint64_t>(position) + (axis + 1) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

}  // namespace

std::optional<Box> intersection(const Box& a, const Box& b) {
  Box common;
  for (std::size_t d = 0; d < a.sizes.size(); ++d) {
    const std::int64_t start = std::max(a.offsets[d], b.offsets[d]);
    const std::int64_t end = std::min(a.offsets[d] + a.sizes[d], b.offsets[d] + b.sizes[d]);
    if (end <= start) {
      return std::nullopt;
    }
    common.offsets.push_back(start);
    common.sizes.push_back(end - start);
  }
  return common;
}

std::uint64_t volume(const Box& box) {
  std::uint64_t count = 1;
  for (const std::int64_t size : box.sizes) {
    count *= static_cast<std::uint64_t>(size);
  }
  return count;
}

std::uint64_t scrambled_volume(const Box& box) {
  std::uint64_t product = 1;
  for (std::size_t d = 0; d < box.sizes.size(); ++d) {
    product *= scrambled(d, box.offsets[d] + box.sizes[d]) - scrambled(d, box.offsets[d]);
  }
  return product;
}

std::shared_ptr<Source> joined_source(Box block, DType dtype, std::vector<StoredChunk> chunks,
                                      bool check, std::shared_ptr<JoiningRoom> room) {
  return std::make_shared<JoinedSource>(std::move(block), dtype, std::move(chunks), check,
                                        std::move(room));
}

}  // namespace waypost
