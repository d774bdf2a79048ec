#include "value/utf8.hpp"

#include <array>
#include <bit>

namespace waypost {

std::optional<char32_t> next_code_point(std::string_view text, std::size_t& at) {
  const auto lead = static_cast<unsigned char>(text[at++]);
  if (lead < 0x80) {
    return lead;
  }
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || text.size() - at < length - 1) {
    return std::nullopt;
  }
  char32_t code_point = lead & (0x7FU >> length);
  for (std::size_t i = 0; i + 1 < length; ++i) {
    const auto next = static_cast<unsigned char>(text[at + i]);
    if ((next & 0xC0U) != 0x80) {
      return std::nullopt;
    }
    code_point = code_point << 6U | (next & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  if (code_point < kSmallest[length] || code_point > 0x10FFFF) {
    return std::nullopt;
  }
  at += length - 1;
  return code_point;
}

void append_utf8(std::string& text, char32_t code_point) {
  if (code_point < 0x80) {
    text += static_cast<char>(code_point);
    return;
  }
  const unsigned tail = code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> tail) | (code_point >> (6 * tail)));
  for (unsigned i = tail; i-- > 0;) {
    text += static_cast<char>(0x80U | ((code_point >> (6 * i)) & 0x3FU));
  }
}

bool is_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    if (!next_code_point(text, at)) {
      return false;
    }
  }
  return true;
}

}  // namespace waypost
