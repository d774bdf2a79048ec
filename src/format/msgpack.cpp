#include "format/msgpack.hpp"

#include <array>
#include <optional>

namespace waypost {
namespace {

// A value is a type byte, then a big-endian count if the type needs one, and then its contents.
struct MsgpackType {
  std::uint8_t count_bytes = 0;
  std::uint8_t fixed_bytes = 0;      // These follow, besides whatever is counted.
  std::uint8_t values_per_item = 0;  // 1 for an array, 2 for a map, and 0 if bytes are counted.
};

constexpr std::uint8_t kFirstListedType = 0xC0;
constexpr std::uint8_t kUnusedType = 0xC1;
constexpr std::array<MsgpackType, 32> kListedTypes = {{
    {},        {},        {},     {},               // Nil, unused, false and true.
    {1},       {2},       {4},                      // Bytes.
    {1, 1},    {2, 1},    {4, 1},                   // Extensions, such as Flax's arrays.
    {0, 4},    {0, 8},                              // Floats.
    {0, 1},    {0, 2},    {0, 4}, {0, 8},           // Unsigned integers.
    {0, 1},    {0, 2},    {0, 4}, {0, 8},           // Signed integers.
    {0, 2},    {0, 3},    {0, 5}, {0, 9}, {0, 17},  // Extensions of a fixed size.
    {1},       {2},       {4},                      // Strings.
    {2, 0, 1}, {4, 0, 1},                           // Arrays.
    {2, 0, 2}, {4, 0, 2},                           // Maps.
}};
constexpr std::size_t kLongestMsgpackHeader = 5;

struct MsgpackValue {
  std::uint64_t size_bytes = 1;  // Without the values inside it.
  std::uint64_t values_inside = 0;
  bool is_map = false;
};

// Returns nothing if `bytes`, which are not empty, do not start with the header of a value.
std::optional<MsgpackValue> read_msgpack_header(std::string_view bytes) {
  const auto code = static_cast<std::uint8_t>(bytes.front());
  if (code < 0x80 || code >= 0xE0) {  // A small integer.
    return MsgpackValue{};
  }
  if (code < 0xA0) {  // A short map, or from 0x90 a short array.
    const bool is_map = code < 0x90;
    return MsgpackValue{1, (code & 0x0FU) * (is_map ? 2U : 1U), is_map};
  }
  if (code < kFirstListedType) {  // A short string.
    return MsgpackValue{1U + (code & 0x1FU)};
  }
  const MsgpackType& type = kListedTypes.at(code - kFirstListedType);
  if (code == kUnusedType || bytes.size() <= type.count_bytes) {
    return std::nullopt;
  }
  std::uint64_t count = 0;
  for (const char byte : bytes.substr(1, type.count_bytes)) {
    count = count << 8U | static_cast<std::uint8_t>(byte);
  }
  return MsgpackValue{
      1U + type.count_bytes + type.fixed_bytes + (type.values_per_item == 0 ? count : 0),
      count * type.values_per_item, type.values_per_item == 2};
}

}  // namespace

bool is_msgpack_map(const Source& source) {
  std::string window;
  std::uint64_t window_offset = 0;
  std::uint64_t offset = 0;
  for (std::uint64_t values_left = 1; values_left > 0; --values_left) {
    if (offset >= source.size() || values_left > source.size() - offset) {
      return false;
    }
    if (offset + kLongestMsgpackHeader > window_offset + window.size()) {
      window = source.read_string(offset, kBlockBytes);
      window_offset = offset;
    }
    const auto value = read_msgpack_header(std::string_view(window).substr(offset - window_offset));
    if (!value || (offset == 0 && !(value->is_map && value->values_inside > 0))) {
      return false;
    }
    offset += value->size_bytes;
    values_left += value->values_inside;
  }
  return offset == source.size();
}

}  // namespace waypost
