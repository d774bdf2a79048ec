#include "format/blob.hpp"

#include <algorithm>

#include "format/decoding.hpp"
#include "io/crc32.hpp"
#include "io/parallel_read.hpp"
#include "io/threads.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Any other blob is read straight into its destination, by several threads.
bool needs_decoding(const BlobRead& read) {
  return read.blob->deflated || (read.blob->swap_width > 1 && read.into != nullptr);
}

// Clears the flag in `sound` of each plain blob that fails. All the reads share one source.
void read_plain(std::span<const BlobRead> reads, bool check, std::span<char> sound) {
  std::vector<Extent> extents;
  std::vector<std::pair<std::size_t, std::optional<std::uint32_t>>> expected;
  extents.reserve(3 * reads.size());
  expected.reserve(3 * reads.size());
  for (std::size_t i = 0; i < reads.size(); ++i) {
    const Blob& blob = *reads[i].blob;
    if (needs_decoding(reads[i])) {
      continue;
    }
    const auto add = [&](Extent extent, std::optional<std::uint32_t> crc) {
      extents.push_back(extent);
      expected.emplace_back(i, crc);
    };
    add({blob.offset - blob.before.size, blob.before.size}, blob.before.crc);
    add({blob.offset, blob.size, reads[i].into}, blob.crc);
    add({blob.offset + blob.size, blob.after.size}, blob.after.crc);
  }
  const auto crcs = read_extents(*reads.front().blob->source, extents,
                                 check ? Checksums::Compute : Checksums::Skip);
  for (std::size_t i = 0; check && i < crcs.size(); ++i) {
    if (expected[i].second.value_or(crcs[i]) != crcs[i]) {
      sound[expected[i].first] = 0;
    }
  }
}

bool read_decoded(const BlobRead& read, bool check) {
  Inflater inflater(real_file_system());  // Reading in order needs no temporary file.
  const DecodedBlob bytes(*read.blob, inflater, check);
  std::vector<std::byte> scratch(read.into == nullptr ? std::min(kCacheSliceBytes, bytes.size())
                                                      : 0);
  for (std::uint64_t at = 0; at < bytes.size() && !bytes.is_damaged(); at += kCacheSliceBytes) {
    std::byte* into = read.into == nullptr ? scratch.data() : read.into + at;
    bytes.read(at, {into, std::min(kCacheSliceBytes, bytes.size() - at)}, Cache::Use);
  }
  return !bytes.is_damaged();
}

}  // namespace

std::vector<const Blob*> read_blobs(std::span<const BlobRead> reads, bool check) {
  std::vector<char> sound(reads.size(), 1);
  for (std::size_t first = 0, end = 0; first < reads.size(); first = end) {
    while (end < reads.size() && reads[end].blob->source == reads[first].blob->source) {
      ++end;
    }
    read_plain(reads.subspan(first, end - first), check, std::span(sound).subspan(first));
  }
  const auto decoded = static_cast<std::size_t>(std::ranges::count_if(reads, needs_decoding));
  if (decoded > 0) {
    parallel_for(reads.size(), std::min(decoded, compute_threads()),
                 [&](std::size_t i, std::size_t /*worker*/) {
                   if (needs_decoding(reads[i]) && !read_decoded(reads[i], check)) {
                     sound[i] = 0;
                   }
                 });
  }

  std::vector<const Blob*> failed;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (sound[i] == 0) {
      failed.push_back(reads[i].blob);
    }
  }
  return failed;
}

std::string read_blob_text(const Blob& blob, bool check) {
  if (blob.size >= kMaxPickleBytes) {
    fail<LimitError>("record {} is larger than 4 GiB", quote(blob.name));
  }
  std::string text(blob.size, '\0');
  const BlobRead read{&blob, reinterpret_cast<std::byte*>(text.data())};
  if (!read_blobs({&read, 1}, check).empty()) {
    fail<DamagedError>("record {} does not match its checksum", quote(blob.name));
  }
  return text;
}

}  // namespace waypost
