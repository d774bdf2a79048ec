// Numbers in text.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace waypost {

// Returns nothing unless all of `text` is one number that fits.
template <class T>
std::optional<T> parse_whole(std::string_view text) {
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

}  // namespace waypost
