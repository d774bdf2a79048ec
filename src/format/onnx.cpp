#include "format/onnx.hpp"

#include <algorithm>
#include <optional>

namespace waypost {
namespace {

// A field is a tag and a number, both varints. The tag's last three bits say whether the number is
// the value, or the size of the bytes that follow.
constexpr std::uint64_t kHoldsNumber = 0;
constexpr std::uint64_t kHoldsBytes = 2;
constexpr std::uint64_t kOnnxVersionTag = 1U << 3U | kHoldsNumber;
constexpr std::uint64_t kOnnxGraphTag = 7U << 3U | kHoldsBytes;
constexpr std::uint64_t kOnnxOperatorSetTag = 8U << 3U | kHoldsBytes;
constexpr std::size_t kLongestVarint = 10;
constexpr int kMostOnnxFields = 100'000;

// Removes a varint from the start of `bytes`. Returns nothing if there is none.
std::optional<std::uint64_t> take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (std::size_t at = 0; at < std::min(bytes.size(), kLongestVarint); ++at) {
    const auto byte = static_cast<std::uint8_t>(bytes[at]);
    value |= std::uint64_t{byte & 0x7FU} << (7 * at);
    if (byte < 0x80) {
      bytes.remove_prefix(at + 1);
      return value;
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_onnx_model(const Source& source) {
  bool has_graph = false;
  bool has_operator_set = false;
  std::uint64_t offset = 0;
  for (int field = 0; field < kMostOnnxFields && offset < source.size(); ++field) {
    const std::string header = source.read_string(offset, 2 * kLongestVarint);
    std::string_view rest = header;
    const auto tag = take_varint(rest);
    const auto number = take_varint(rest);
    if (!tag || !number || (field == 0 && *tag != kOnnxVersionTag)) {
      return false;
    }
    offset += header.size() - rest.size();
    if (*tag % 8 == kHoldsBytes && *number <= source.size() - offset) {
      offset += *number;
    } else if (*tag % 8 != kHoldsNumber) {
      return false;
    }
    has_graph = has_graph || *tag == kOnnxGraphTag;
    has_operator_set = has_operator_set || *tag == kOnnxOperatorSetTag;
  }
  return has_graph && has_operator_set && offset == source.size();
}

}  // namespace waypost
