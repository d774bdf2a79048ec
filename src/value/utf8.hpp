// UTF-8 decoding and encoding.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace waypost {

// Decodes the character at `at` and moves past it. On bad bytes, returns nothing and moves by one.
// Surrogates pass, as they do in pickles.
std::optional<char32_t> next_code_point(std::string_view text, std::size_t& at);

void append_utf8(std::string& text, char32_t code_point);

bool is_utf8(std::string_view text);

inline bool is_surrogate(char32_t code_point) {
  return code_point >= 0xD800 && code_point <= 0xDFFF;
}

}  // namespace waypost
