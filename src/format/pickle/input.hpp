// The bytes of a pickle, and the values that they spell out without the stack.
#pragma once

#include <charconv>
#include <optional>

#include "format/little_endian.hpp"
#include "format/pickle/opcodes.hpp"
#include "waypost/value.hpp"

namespace waypost {

// Members throw DamagedError or LimitError.
class PickleInput : public Cursor {
 public:
  explicit PickleInput(std::string_view bytes)
      : Cursor(bytes, "the pickle"), budget_(16 * bytes.size() + (16U << 20U)) {}

  // Nothing, with nothing read, if `op` is of another kind.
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

  // A few bytes can refer to a large value again and again, and have it copied each time.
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
