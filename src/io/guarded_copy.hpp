// Reading memory that its owner might free meanwhile.
#pragma once

#include <cstddef>
#include <span>

namespace waypost {

// Fills `into` from `sources`, one after another; their sizes add up to its own. Returns false,
// where a plain copy would crash, if some of them are not mapped. The kernel does the reading, at
// about half the speed. Where a sandbox forbids that, this is a plain copy.
bool guarded_copy(std::span<std::byte> into, std::span<const std::span<const std::byte>> sources);

}  // namespace waypost
