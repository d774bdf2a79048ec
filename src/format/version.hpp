// The version of everything that Waypost stores.
#pragma once

namespace waypost {

inline constexpr int kFormatVersion = 1;
// The version of what release 0.1 would misread: a journal that may have additions, a rewind, and
// the manifest of a slim folder.
inline constexpr int kSecondVersion = 2;

}  // namespace waypost
