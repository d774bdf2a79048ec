// Which commit the running code is from.
#pragma once

#include <future>
#include <optional>
#include <string>
#include <vector>

#include "waypost/errors.hpp"

namespace waypost {

struct GitState {
  std::string commit;
  bool is_dirty = false;  // A file that git tracks differs from the commit.
};

// Asks git about the repository of the first of `folders` that lies in one, and does not wait,
// since git takes seconds on a network mount. The answer is nothing if there is no such repository,
// or if git is missing or takes over 10 seconds. A process asks once for each list of folders,
// since later edits do not change the code that it has loaded. Safe from any thread.
std::shared_future<std::optional<GitState>> ask_git(const std::vector<Path>& folders);

}  // namespace waypost
