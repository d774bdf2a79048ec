// The version of everything that Waypost stores.
#pragma once

namespace waypost {

inline constexpr int kFormatVersion = 1;

}  // namespace waypost
