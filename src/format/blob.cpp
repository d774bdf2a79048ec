#include "format/blob.hpp"

#include <algorithm>

#include "format/zip/inflater.hpp"
#include "io/crc32.hpp"
#include "io/parallel_read.hpp"
#include "io/threads.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Clears the flag in `sound` of each stored blob that fails. All the reads share one source.
void read_stored(std::span<const BlobRead> reads, bool check, std::span<char> sound) {
  std::vector<Extent> extents;
  std::vector<std::pair<std::size_t, std::optional<std::uint32_t>>> expected;
  extents.reserve(3 * reads.size());
  expected.reserve(3 * reads.size());
  for (std::size_t i = 0; i < reads.size(); ++i) {
    const Blob& blob = *reads[i].blob;
    if (blob.deflated) {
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

bool read_deflated(const BlobRead& read, bool check) {
  constexpr std::uint64_t kSliceBytes = 256U << 10U;
  const Blob& blob = *read.blob;
  Inflater inflater(*blob.source, blob.offset, blob.stored_size);
  std::vector<std::byte> scratch(read.into == nullptr ? std::min(kSliceBytes, blob.size) : 0);
  std::uint32_t crc = 0;
  for (std::uint64_t at = 0; at < blob.size; at += kSliceBytes) {
    const std::span slice(read.into == nullptr ? scratch.data() : read.into + at,
                          std::min(kSliceBytes, blob.size - at));
    if (!inflater.read(slice)) {
      return false;
    }
    crc = crc32(slice, crc);
  }
  return !check || blob.crc.value_or(crc) == crc;
}

}  // namespace

std::vector<const Blob*> read_blobs(std::span<const BlobRead> reads, bool check) {
  std::vector<char> sound(reads.size(), 1);
  for (std::size_t first = 0, end = 0; first < reads.size(); first = end) {
    while (end < reads.size() && reads[end].blob->source == reads[first].blob->source) {
      ++end;
    }
    read_stored(reads.subspan(first, end - first), check, std::span(sound).subspan(first));
  }
  std::vector<std::size_t> slow;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (reads[i].blob->deflated || reads[i].blob->swap_width > 1) {
      slow.push_back(i);
    }
  }
  parallel_for(slow.size(), compute_threads(), [&](std::size_t task, std::size_t /*worker*/) {
    const auto& [blob, into] = reads[slow[task]];
    if (blob->deflated && !read_deflated(reads[slow[task]], check)) {
      sound[slow[task]] = 0;
    } else if (into != nullptr && blob->swap_width > 1) {
      swap_bytes({into, blob->size}, blob->swap_width);
    }
  });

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

void swap_bytes(std::span<std::byte> bytes, std::size_t width) {
  for (std::size_t at = 0; at + width <= bytes.size(); at += width) {
    std::reverse(bytes.data() + at, bytes.data() + at + width);
  }
}

}  // namespace waypost
