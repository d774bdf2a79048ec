// A set of names in a fixed size: a Bloom filter. It never denies a name that it was given, and
// seldom claims one that it was not.
#pragma once

#include <array>
#include <bitset>
#include <string>
#include <string_view>

#include "io/crc32.hpp"
#include "io/source.hpp"

namespace waypost {

class NameFilter {
 public:
  static constexpr std::size_t kBits = 512;

  NameFilter() = default;
  // Takes what `text` gives. Throws std::invalid_argument.
  explicit NameFilter(const std::string& text) : bits_(text) {}

  void add(std::string_view name) {
    for (const std::size_t bit : bits_of(name)) {
      bits_.set(bit);
    }
  }
  bool may_contain(std::string_view name) const {
    const auto [first, second] = bits_of(name);
    return bits_.test(first) && bits_.test(second);
  }
  // Binary digits, or nothing for an empty set.
  std::string text() const { return bits_.none() ? "" : bits_.to_string(); }

 private:
  static std::array<std::size_t, 2> bits_of(std::string_view name) {
    const std::uint32_t crc = crc32(bytes_of(name));
    return {crc % kBits, (crc >> 16U) % kBits};
  }

  std::bitset<kBits> bits_;
};

}  // namespace waypost
