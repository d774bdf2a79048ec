// Reading and writing the integers of binary formats.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "waypost/errors.hpp"

namespace waypost {

static_assert(std::endian::native == std::endian::little, "Waypost needs a little-endian machine");

template <class T>
void put(std::string& out, std::type_identity_t<T> number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

// Thrown when bytes run out. A caller that has read only a prefix may read more and try again.
class EndsEarly : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

// Reads forward, never past the end.
class Cursor {
 public:
  // `what` names the bytes in errors.
  Cursor(std::string_view bytes, const char* what) : bytes_(bytes), what_(what) {}

  std::size_t position() const { return position_; }
  std::size_t remaining() const { return bytes_.size() - position_; }

  std::string_view take(std::uint64_t size) {
    if (size > remaining()) {
      throw EndsEarly(std::string(what_) + " ends too early");
    }
    position_ += size;
    return bytes_.substr(position_ - size, size);
  }

  template <class T>
  T get() {
    T number;
    std::memcpy(&number, take(sizeof number).data(), sizeof number);
    return number;
  }

  // Returns the next line without its newline.
  std::string_view line() {
    const std::string_view text = take(bytes_.substr(position_).find('\n'));
    take(1);
    return text;
  }

 private:
  std::string_view bytes_;
  const char* what_;
  std::size_t position_ = 0;
};

}  // namespace waypost
