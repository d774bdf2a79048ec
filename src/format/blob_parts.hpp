// Reads blobs a part at a time, for memory that is too small to take them whole.
#pragma once

#include <memory>
#include <unordered_map>

#include "format/decoding.hpp"

namespace waypost {

struct BlobPart {
  const Blob* blob;
  std::uint64_t from;
  std::span<std::byte> into;
};

// Remembers how far each blob has been read. For one thread at a time.
class BlobPartReader {
 public:
  // The parts of one blob come in order and without gaps, and the blob is checked with its last.
  // Returns the blobs that failed their checks.
  std::vector<const Blob*> read(std::span<const BlobPart> parts, bool check);

 private:
  void read_plain(std::span<const BlobPart> parts, bool check, std::vector<const Blob*>& failed);
  bool read_decoded(const BlobPart& part, bool check);

  std::unordered_map<const Blob*, std::uint32_t> crcs_;  // Of the bytes so far.
  Inflater inflater_{real_file_system()};
  std::unordered_map<const Blob*, DecodedBlob> decoded_;
};

}  // namespace waypost
