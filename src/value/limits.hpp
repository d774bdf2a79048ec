// Bounds on what is read and written, far above real use. Passing one is a LimitError.
#pragma once

#include <cstddef>
#include <cstdint>

namespace waypost {

inline constexpr std::size_t kMaxNesting = 1000;
inline constexpr std::size_t kMaxDimensions = 64;
inline constexpr std::uint64_t kMaxPickleBytes = std::uint64_t{4} << 30U;
// Items in a dict key or set member, counted through shared references: hashing visits them all.
inline constexpr std::size_t kMaxKeyItems = 1000;

}  // namespace waypost
