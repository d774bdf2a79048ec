#include "format/torch/stream.hpp"

#include <algorithm>
#include <optional>

#include "format/detect.hpp"
#include "format/little_endian.hpp"
#include "format/torch/legacy_reader.hpp"
#include "format/zip/layout.hpp"

namespace waypost {
namespace {

constexpr std::string_view kEndMark = "PK\5\6";

// Returns where the zip file ends, if its end record is the one at `at`. That record's directory
// stops just before it. A tensor's bytes or a later file may hold end records too, but theirs count
// from another start.
std::optional<std::uint64_t> size_by_end_record(const Source& stream, std::uint64_t at) {
  constexpr std::uint64_t kLocatorBytes = 20;
  constexpr std::uint64_t kEnd64Bytes = 56;
  if (at < kLocatorBytes || stream.size() - at < kEndBytes) {
    return std::nullopt;
  }
  const std::string bytes = stream.read_string(at - kLocatorBytes, kLocatorBytes + kEndBytes);
  Cursor in(bytes, "the end of a zip file");
  const bool has_locator = in.get<std::uint32_t>() == kLocator64Signature;
  in.take(4);
  const auto end64_offset = in.get<std::uint64_t>();
  in.take(4 + 12);
  const std::uint64_t directory_size = in.get<std::uint32_t>();
  const std::uint64_t directory_offset = in.get<std::uint32_t>();
  const auto comment_size = in.get<std::uint16_t>();
  const bool is_own = has_locator ? end64_offset + kEnd64Bytes + kLocatorBytes == at
                                  : directory_offset + directory_size == at;
  return is_own ? std::optional(at + kEndBytes + comment_size) : std::nullopt;
}

std::optional<std::uint64_t> find_zip_end(const Source& stream, std::uint64_t from) {
  constexpr std::uint64_t kLargestPiece = 4U << 20U;
  for (std::uint64_t piece = 16U << 10U; from < stream.size();
       from += piece, piece = std::min(2 * piece, kLargestPiece)) {
    const std::string bytes = stream.read_string(from, piece + kEndMark.size() - 1);
    for (auto at = bytes.find(kEndMark); at != bytes.npos; at = bytes.find(kEndMark, at + 1)) {
      if (const auto size = size_by_end_record(stream, from + at)) {
        return size;
      }
    }
  }
  return std::nullopt;
}

// The end record of the stream's last zip file lies at or after this offset.
std::uint64_t start_of_tail(const Source& stream) {
  return stream.size() - std::min<std::uint64_t>(stream.size(), kEndBytes + kTrailerBytes);
}

std::uint64_t zip_size(const Source& stream) {
  // Most streams hold one file, and a look at the end spares reading it twice.
  const auto whole = find_zip_end(stream, start_of_tail(stream));
  return whole ? *whole : find_zip_end(stream, 0).value_or(stream.size());
}

}  // namespace

std::uint64_t first_file_size(const Source& stream) {
  try {
    const Format format = detect_format(stream);
    return std::min(stream.size(), format == Format::TorchZip      ? zip_size(stream)
                                   : format == Format::TorchLegacy ? legacy_file_size(stream)
                                                                   : stream.size());
  } catch (const Error&) {
    return stream.size();  // Loading it says what is wrong.
  }
}

std::vector<std::shared_ptr<const Source>> split_into_zip_files(
    const std::shared_ptr<const Source>& stream) {
  // A file that was cut off has no end record, and is not worth reading through.
  if (stream->read_string(start_of_tail(*stream), stream->size()).find(kEndMark) ==
      std::string::npos) {
    return {};
  }
  std::vector<std::shared_ptr<const Source>> files;
  for (std::uint64_t offset = 0; offset < stream->size(); offset += files.back()->size()) {
    const auto rest = slice_source(stream, offset, stream->size() - offset);
    if (rest->read_string(0, 4) != "PK\3\4") {
      return {};
    }
    files.push_back(slice_source(stream, offset, std::min(zip_size(*rest), rest->size())));
  }
  return files.size() > 1 ? files : decltype(files)();
}

}  // namespace waypost
