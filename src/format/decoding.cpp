#include "format/decoding.hpp"

#include <algorithm>
#include <cstring>
#include <new>

#include "io/crc32.hpp"
#include "io/durable.hpp"
#include "io/memory.hpp"
#include "io/threads.hpp"

namespace waypost {

bool Inflater::read(const Blob& blob, std::uint64_t offset, std::span<std::byte> into) {
  if (!spilled_at_.contains(&blob)) {
    if (offset == 0) {
      start(blob);
    }
    if (current_ == &blob && stream_.total_out == offset) {
      return read_next(into);
    }
    if (!spill(blob)) {
      return false;
    }
  }
  read_all(*spill_, spilled_at_.at(&blob) + offset, into, Cache::Use, spill_bytes_);
  return true;
}

void Inflater::start(const Blob& blob) {
  inflateEnd(&stream_);
  stream_ = {};
  if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) {  // The sign says that there is no zlib header.
    throw std::bad_alloc();
  }
  current_ = &blob;
}

bool Inflater::read_next(std::span<std::byte> into) {
  stream_.next_out = reinterpret_cast<Bytef*>(into.data());
  stream_.avail_out = static_cast<uInt>(into.size());
  for (int status = Z_OK; stream_.avail_out > 0 && status == Z_OK;) {
    if (stream_.avail_in == 0) {
      const std::uint64_t size =
          std::min(current_->stored_size - stream_.total_in, kCacheSliceBytes);
      input_ = current_->source->read_string(current_->offset + stream_.total_in, size);
      stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
      stream_.avail_in = static_cast<uInt>(input_.size());
    }
    status = inflate(&stream_, Z_NO_FLUSH);
  }
  return stream_.avail_out == 0;
}

bool Inflater::spill(const Blob& blob) {
  if (!spill_) {
    const ScratchGuard name(
        fs_, scratch_path(std::filesystem::temp_directory_path() / "inflated", Scratch::File));
    spill_ = fs_.open(name.path(), OpenMode::Create);
  }
  start(blob);
  std::vector<std::byte> slice;
  for (std::uint64_t at = 0; at < blob.size; at += slice.size()) {
    slice.resize(std::min(kCacheSliceBytes, blob.size - at));
    if (!read_next(slice)) {
      return false;
    }
    write_all(*spill_, spill_bytes_ + at, slice, Cache::Use);
    poll_interrupt();
  }
  spilled_at_[&blob] = spill_bytes_;
  spill_bytes_ += blob.size;
  return true;
}

void DecodedBlob::read(std::uint64_t offset, std::span<std::byte> into, Cache cache) const {
  const std::size_t width = blob_.swap_width;
  const std::uint64_t start = offset / width * width;
  const std::uint64_t end = std::min(round_up(offset + into.size(), width), blob_.size);
  if (start < offset || end > offset + into.size()) {  // The range splits big-endian numbers.
    std::vector<std::byte> wider(end - start);
    read(start, wider, cache);
    std::memcpy(into.data(), &wider[offset - start], into.size());
    return;
  }
  was_read_ = true;
  if (blob_.deflated) {
    malformed_ = malformed_ || !inflater_.read(blob_, offset, into);
  } else {
    blob_.source->read(blob_.offset + offset, into, cache);
  }
  if (check_ && offset == checked_bytes_) {
    crc_ = crc32(into, crc_);
    checked_bytes_ += into.size();
  }
  for (std::size_t at = 0; width > 1 && at + width <= into.size(); at += width) {
    std::reverse(into.data() + at, into.data() + at + width);
  }
}

bool DecodedBlob::is_damaged() const {
  const auto differs = [&](std::uint64_t offset, const Frame& frame) {
    return crc32(bytes_of(blob_.source->read_string(offset, frame.size))) != frame.crc;
  };
  return malformed_ ||
         (check_ && is_checked() &&
          (crc_ != blob_.crc || differs(blob_.offset - blob_.before.size, blob_.before) ||
           differs(blob_.offset + blob_.stored_size, blob_.after)));
}

}  // namespace waypost
