// Verifies a file, or all the checkpoints in a folder.
#pragma once

#include <functional>
#include <optional>

#include "foreign/describing.hpp"
#include "format/pickle/safe_set.hpp"
#include "io/file_system.hpp"
#include "waypost/files.hpp"

namespace waypost {

struct Verification {
  Path path;
  Report report{};
  std::vector<Suspect> suspects{};     // Classes that a safe load would refuse.
  std::optional<std::string> error{};  // Why it could not be checked.
};

// Calls `on_result` at least once. In a folder, takes the checkpoints of its run or layout, and any
// other file that is one by its contents or its extension. Shards are checked through their index.
// Returns the foreign files that it passed over in folders, each named by its path.
std::vector<ForeignItem> verify_all(FileSystem& fs, const Path& path,
                                    const std::function<void(const Verification&)>& on_result);

}  // namespace waypost
