#include "format/detect.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#include "format/little_endian.hpp"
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

std::string_view without_space(std::string_view head) {
  head.remove_prefix(head.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  return head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
}

bool is_markup(std::string_view head) {
  std::string start(without_space(head).substr(0, 9));
  for (char& c : start) {
    c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return start == "<!doctype" || start.starts_with("<html") || start.starts_with("<head") ||
         start.starts_with("<?xml") || start.starts_with("<!--");
}

// Finishes "this is ...".
std::string_view what_it_is(std::string_view head) {
  static constexpr auto kSignatures = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"version https://git-lfs", "a Git LFS pointer, and not the file itself; run 'git lfs pull'"},
      {"/annex/objects/", "a git-annex pointer, and not the file itself; run 'git annex get'"},
      {"\x1f\x8b", "gzip data; unpack it with gunzip first"},
      {"BZh", "bzip2 data; unpack it with bunzip2 first"},
      {"\xfd\x37zXZ", "xz data; unpack it with unxz first"},
      {"\x28\xb5\x2f\xfd", "zstd data; unpack it with unzstd first"},
      {"\x93NUMPY", "a NumPy array file; read it with numpy.load"},
      {"\x89HDF", "an HDF5 file, which Waypost does not read"},
      {"GGUF", "a GGUF model, which Waypost does not read"},
      {"PK\5\6", "an empty zip file, with no record in it"},
  });
  for (const auto& [signature, meaning] : kSignatures) {
    if (head.starts_with(signature)) {
      return meaning;
    }
  }
  if (head.empty()) {
    return "an empty file, with not even a first record; was a save or copy cut off?";
  }
  if (is_markup(head)) {
    return "an HTML or XML page, most likely a server's reply in place of a download; fetch it "
           "again";
  }
  if (head.size() > 262 && head.substr(257, 5) == "ustar") {
    return "a tar archive; unpack it or, if it is from torch 0.1, load it with torch and save it "
           "again";
  }
  if ((head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) ||
      head.starts_with("(dp") || head.starts_with("(lp") || head.starts_with("}q")) {
    return "a plain pickle, which torch.save did not write; if you trust it, read it with "
           "pickle.load";
  }
  if (head.find_first_not_of('\0') == head.npos) {
    return "a file that starts with zeros in place of a record, as after a crash in mid-write";
  }
  if (without_space(head).starts_with('{')) {
    return "a JSON file, but no index of shards";
  }
  return "no torch or safetensors file: its first record is of no known kind";
}

}  // namespace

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
  if (head.starts_with("PK\3\4") || starts_like_ours(source) || ends_like_ours(source)) {
    return Format::TorchZip;
  }
  if (without_space(head).starts_with('{') && head.find("\"weight_map\"") != head.npos) {
    return Format::ShardIndex;
  }
  fail<NoCheckpoint>("this is {}", what_it_is(head));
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
