#include "format/blob_parts.hpp"

#include <algorithm>
#include <tuple>

#include "io/crc32.hpp"
#include "io/parallel_read.hpp"

namespace waypost {
namespace {

bool is_last(const BlobPart& part) { return part.from + part.into.size() == part.blob->size; }

}  // namespace

std::vector<const Blob*> BlobPartReader::read(std::span<const BlobPart> parts, bool check) {
  std::vector<const Blob*> failed;
  std::vector<BlobPart> plain;
  for (const BlobPart& part : parts) {
    if (!part.blob->deflated && part.blob->swap_width == 1) {
      plain.push_back(part);
    } else if (!read_decoded(part, check)) {
      failed.push_back(part.blob);
    }
  }
  std::ranges::sort(plain, {}, [](const BlobPart& part) {
    return std::tuple(part.blob->source.get(), part.blob->offset, part.blob->size, part.from);
  });
  for (auto first = plain.begin(); first != plain.end();) {
    const auto end = std::find_if(first, plain.end(), [&](const BlobPart& part) {
      return part.blob->source != first->blob->source;
    });
    read_plain({first, end}, check, failed);
    first = end;
  }
  return failed;
}

// All the parts share one source. Each makes three extents: a frame, itself, and a frame.
void BlobPartReader::read_plain(std::span<const BlobPart> parts, bool check,
                                std::vector<const Blob*>& failed) {
  const auto frames_of = [](const BlobPart& part) {
    return std::pair(part.from == 0 ? part.blob->before : Frame(),
                     is_last(part) ? part.blob->after : Frame());
  };
  std::vector<Extent> extents;
  for (const BlobPart& part : parts) {
    const auto [before, after] = frames_of(part);
    const std::uint64_t start = part.blob->offset + part.from;
    extents.push_back({start - before.size, before.size});
    extents.push_back({start, part.into.size(), part.into.data()});
    extents.push_back({start + part.into.size(), after.size});
  }
  const auto found = read_extents(*parts.front().blob->source, extents,
                                  check ? Checksums::Compute : Checksums::Skip);
  for (std::size_t i = 0; check && i < parts.size(); ++i) {
    const BlobPart& part = parts[i];
    const auto [before, after] = frames_of(part);
    std::uint32_t& crc = crcs_[part.blob];
    crc = join_crc32(part.from == 0 ? 0 : crc, found[3 * i + 1], part.into.size());
    if (found[3 * i] != before.crc || found[3 * i + 2] != after.crc ||
        (is_last(part) && part.blob->crc.value_or(crc) != crc)) {
      failed.push_back(part.blob);
    }
  }
}

bool BlobPartReader::read_decoded(const BlobPart& part, bool check) {
  const DecodedBlob& bytes =
      decoded_.try_emplace(part.blob, *part.blob, inflater_, check).first->second;
  for (std::uint64_t at = 0; at < part.into.size(); at += kCacheSliceBytes) {
    bytes.read(part.from + at,
               part.into.subspan(at, std::min(kCacheSliceBytes, part.into.size() - at)),
               Cache::Use);
  }
  const bool is_sound = !bytes.is_damaged();
  if (is_last(part)) {
    decoded_.erase(part.blob);
  }
  return is_sound;
}

}  // namespace waypost
