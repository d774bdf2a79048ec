// A blob is a run of stored bytes with at most one checksum: a tensor's storage, or a record of the
// format such as the pickle.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/source.hpp"
#include "waypost/value.hpp"

namespace waypost {

// A frame is the format's own bytes just before or after a blob. Their checksum is known.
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
  std::uint8_t swap_width = 1;              // Above 1, numbers of this width are big-endian.
  std::uint8_t width_of_unknown_order = 1;  // The same, if the file does not state its byte order.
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

// Reads one of a format's small records whole. Throws DamagedError or LimitError.
std::string read_blob_text(const Blob& blob, bool check);

}  // namespace waypost
