// The bytes of a pickle, and the values that they spell out without the stack.
#pragma once

#include <charconv>
#include <optional>

#include "format/little_endian.hpp"
#include "format/pickle/opcodes.hpp"
#include "waypost/value.hpp"

namespace waypost {

// Every member throws DamagedError or LimitError.
class PickleInput : public Cursor {
 public:
  explicit PickleInput(std::string_view bytes)
      : Cursor(bytes, "the pickle"), budget_(16 * bytes.size() + (16U << 20U)) {}

  // Reads the value that `op` spells out. If `op` is no literal, reads and returns nothing.
  std::optional<Value> read_literal(Op op);
  Value global(std::string_view module, std::string_view name);

  template <class Number>
  Number number_line() {
    const std::string_view digits = line();
    Number number{};
    if (std::from_chars(digits.begin(), digits.end(), number).ptr != digits.end() ||
        digits.empty()) {
      malformed("expected a number");
    }
    return number;
  }

  // Charges a copy to the pickle's budget, since a few bytes can have a large value copied often.
  void spend(std::size_t cost);
  [[noreturn]] void malformed(std::string_view what) const;

 private:
  template <class Length>
  std::string counted() {
    return std::string(take(get<Length>()));
  }

  Value text(std::string bytes) const;
  Value integer_line();

  std::size_t budget_;
};

}  // namespace waypost
