// Which commit the running code is from.
#pragma once

#include <optional>
#include <string>

#include "waypost/errors.hpp"

namespace waypost {

struct GitState {
  std::string commit;
  bool is_dirty = false;  // A file that git tracks differs from the commit.
};

// Asks git about the repository that holds `folder`. Returns nothing if there is none, or if git is
// missing or takes over 10 seconds. A process asks once for each folder, since later edits do not
// change the code that it has loaded. Safe from any thread.
std::optional<GitState> git_state(const Path& folder);

}  // namespace waypost
