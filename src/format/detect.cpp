#include "format/detect.hpp"

#include <array>

#include "format/little_endian.hpp"
#include "format/other_formats.hpp"
#include "format/zip/reader.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kHeadBytes = 64U << 10U;

bool is_legacy(std::string_view head) {
  constexpr auto kMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv;
  // The magic number comes after the protocol, and from protocol 4 after a frame too.
  return head.starts_with("L119547037146038801333356L\n") ||
         (head.starts_with('\x80') && head.substr(0, 11 + kMagic.size()).find(kMagic) != head.npos);
}

bool is_safetensors(std::string_view head) {
  constexpr std::uint64_t kAnyHeaderIsBelow = std::uint64_t{1} << 32U;
  return head.size() > 8 && Cursor(head, "").get<std::uint64_t>() < kAnyHeaderIsBelow &&
         head[8] == '{';
}

// torch.save writes its pickle first, padded with a field named "FB". That tells most of its files
// without a look at their directory.
bool starts_with_torch_pickle(std::string_view head) {
  constexpr std::size_t kNameSizeAt = 26;
  if (head.size() < kLocalHeaderBytes) {
    return false;
  }
  const auto name_size = Cursor(head.substr(kNameSizeAt), "").get<std::uint16_t>();
  return head.substr(kLocalHeaderBytes, name_size + 2U).ends_with("/data.pklFB");
}

}  // namespace

ForeignFormat::ForeignFormat(std::string_view description, std::string_view where)
    : NoCheckpoint(compose("{}this is {}", where, description)), description_(description) {}

std::string_view format_name(Format format) {
  constexpr std::array kNames = {"torch zip",   "torch legacy",           "safetensors",
                                 "shard index", "distributed checkpoint", "several files"};
  return kNames.at(static_cast<std::size_t>(format));
}

Format detect_format(const Source& source) {
  const std::string head = source.read_string(0, kHeadBytes);
  // These two are tested before Waypost's marks, since their last tensor may hold a Waypost file.
  if (is_legacy(head)) {
    return Format::TorchLegacy;
  }
  if (is_safetensors(head)) {
    return Format::Safetensors;
  }
  const bool is_zip = head.starts_with("PK\3\4");
  if ((is_zip && starts_with_torch_pickle(head)) || starts_like_ours(source) ||
      ends_like_ours(source)) {
    return Format::TorchZip;
  }
  if (is_zip) {
    if (const auto description = describe_foreign_zip(source)) {
      throw ForeignFormat(*description);
    }
    return Format::TorchZip;
  }
  if (without_leading_space(head).starts_with('{') && head.find("\"weight_map\"") != head.npos) {
    return Format::ShardIndex;
  }
  const OtherFormat other = identify_other_format(source, head);
  if (other.foreign) {
    throw ForeignFormat(other.description);
  }
  fail<NoCheckpoint>("this is {}", other.description);
}

bool is_checkpoint_file(FileSystem& fs, const Path& path) {
  try {
    detect_format(*open_source(fs, path));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace waypost
