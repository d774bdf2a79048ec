// Turns a blob's stored bytes into the bytes that they stand for: inflated, and little-endian.
// A blob that is joined from others is a Source already, and so needs nothing more here.
#pragma once

#include <zlib.h>

#include <unordered_map>

#include "format/blob.hpp"

namespace waypost {

// Reads deflated blobs in the memory of one zlib stream. A blob that is read out of order is first
// inflated into a temporary file, since starting over for each piece would take quadratic time.
class Inflater {
 public:
  explicit Inflater(FileSystem& fs) : fs_(fs) {}
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  // `into` is under 4 GiB. Returns false if the blob's stream is malformed or ends early.
  bool read(const Blob& blob, std::uint64_t offset, std::span<std::byte> into);

 private:
  void start(const Blob& blob);
  bool read_next(std::span<std::byte> into);
  bool spill(const Blob& blob);

  FileSystem& fs_;
  const Blob* current_ = nullptr;
  z_stream stream_{};
  std::string input_;
  std::unique_ptr<File> spill_;
  std::uint64_t spill_bytes_ = 0;
  std::unordered_map<const Blob*, std::uint64_t> spilled_at_;
};

// The decoded bytes of one blob. Reading them from start to end also compares the checksum.
// All that share an Inflater are for one thread at a time. The arguments outlive this object.
class DecodedBlob final : public Source {
 public:
  DecodedBlob(const Blob& blob, Inflater& inflater, bool check)
      : blob_(blob), inflater_(inflater), check_(check && blob.crc) {}

  std::uint64_t size() const override { return blob_.size; }
  // Damage is not thrown here, so ask `is_damaged` before trusting the bytes.
  void read(std::uint64_t offset, std::span<std::byte> into, Cache cache) const override;

  bool was_read() const { return was_read_; }
  // Whether the reads so far have covered all that there is to check.
  bool is_checked() const { return !check_ || checked_bytes_ == blob_.size; }
  bool is_damaged() const;

 private:
  const Blob& blob_;
  Inflater& inflater_;
  bool check_;
  mutable bool was_read_ = false;
  mutable bool malformed_ = false;
  mutable std::uint64_t checked_bytes_ = 0;
  mutable std::uint32_t crc_ = 0;
};

}  // namespace waypost
