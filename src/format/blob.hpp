// Runs of stored bytes, and reading them with their checks.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/source.hpp"
#include "waypost/value.hpp"

namespace waypost {

// Bytes of the format itself whose checksum is known.
struct Frame {
  std::uint32_t size = 0;
  std::uint32_t crc = 0;
};

struct Blob {
  std::string name;  // As the format calls it.
  std::shared_ptr<const Source> source;
  std::uint64_t offset = 0;
  std::uint64_t stored_size = 0;
  std::uint64_t size = 0;  // Once inflated.
  std::optional<std::uint32_t> crc{};
  bool deflated = false;
  std::uint8_t swap_width = 1;  // Above 1, numbers of this width are big-endian.
  Frame before{};
  Frame after{};
  std::shared_ptr<Storage> storage{};  // Null unless it holds tensors.
  bool joined = false;                 // Made of other blobs, which have the checksums.
  bool is_whole_file = false;  // Its checksum is from a manifest, and other blobs lie inside it.
};

struct BlobRead {
  const Blob* blob;
  std::byte* into;  // Room for `size` bytes, or null to check only.
};

// The reads are grouped by source, and in file order. Returns the blobs that failed their checks.
std::vector<const Blob*> read_blobs(std::span<const BlobRead> reads, bool check);

// For the small records of a format. Throws DamagedError or LimitError.
std::string read_blob_text(const Blob& blob, bool check);

}  // namespace waypost
