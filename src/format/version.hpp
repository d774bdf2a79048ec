// The version of everything that Waypost stores.
#pragma once

namespace waypost {

inline constexpr int kFormatVersion = 1;
// The version of a folder whose journal may have additions.
inline constexpr int kSharedVersion = 2;

}  // namespace waypost
