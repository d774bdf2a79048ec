// Names the files that Waypost does not read. A foreign file is in another program's format, such
// as NumPy's, and shows no sign of being cut off. Waypost cannot tell whether its values are right.
//
// A description finishes the sentence "this is ...", and says what to do with the file.
#pragma once

#include <optional>
#include <string_view>

#include "io/source.hpp"

namespace waypost {

struct OtherFormat {
  std::string_view description;
  bool foreign = false;  // Otherwise it is what a failed save, copy or download leaves behind.
};

// For a source that is no zip file and no checkpoint. `head` is its first bytes. Throws IoError.
OtherFormat identify_other_format(const Source& source, std::string_view head);

// Describes a zip file that torch.save did not write. Returns nothing if torch.save may have, as
// when the file has lost its directory. Throws IoError.
std::optional<std::string_view> describe_foreign_zip(const Source& source);

// Skips a byte order mark and white space.
std::string_view without_leading_space(std::string_view text);

}  // namespace waypost
