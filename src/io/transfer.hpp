// Carrying on through short and interrupted reads and writes.
#pragma once

#include <cerrno>
#include <cstdint>
#include <span>

#include "waypost/errors.hpp"

namespace waypost {

// `move(offset, bytes)` returns how many it read or wrote. False if that was ever none.
template <class Byte, class Move>
[[nodiscard]] bool move_all(std::uint64_t offset, std::span<Byte> bytes, const Move& move) {
  while (!bytes.empty()) {
    try {
      const std::size_t count = move(offset, bytes);
      if (count == 0) {
        return false;
      }
      offset += count;
      bytes = bytes.subspan(count);
    } catch (const IoError& error) {
      if (error.code() != EINTR) {
        throw;
      }
    }
  }
  return true;
}

}  // namespace waypost
