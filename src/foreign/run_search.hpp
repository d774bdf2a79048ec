// Finds the runs in and below a folder, by names alone. It changes nothing.
//
//   A folder is              if it has
//   Waypost's run            settings under `.waypost`. Nothing below it is looked at.
//   another program's run    checkpoints that are folders, or files whose names tell of training,
//                            and no run of Waypost's below it. The runs below it are parts of it,
//                            unless the search starts there.
//
// Hidden folders and checkpoints are not entered. A link counts only if it leads straight to a run
// that is not found otherwise, so no search loops or strays.
#pragma once

#include <string>
#include <vector>

#include "catalog/folder.hpp"

namespace waypost {

inline constexpr int kDeepestRun = 8;  // In levels below the folder that is searched.

struct FoundRun {
  Path path;
  bool has_settings = false;  // Otherwise no keep rules are stored there.
  bool is_link = false;       // Then its files may lie outside the folder that was searched.
};

struct FoundRuns {
  std::vector<FoundRun> runs;            // In path order. The folder itself may be the first.
  std::vector<std::string> passed_over;  // A sentence for each folder that could not be searched.
};

// Counts folders as its work. Throws IoError only if `folder` itself cannot be read.
FoundRuns find_runs(const Folder& folder);

}  // namespace waypost
