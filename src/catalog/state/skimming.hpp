// Tells which lines of a journal can go unread. Most lines are saves of checkpoints that were
// retired long ago, and decoding them is most of the cost of a look at a run.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "catalog/folder.hpp"

namespace waypost {

class Skimmer {
 public:
  // Lists the folder. Throws IoError.
  explicit Skimmer(const Folder& folder);

  // Whether this sound line's JSON is the save of a name that the folder lacks. False if in doubt.
  bool is_retired_save(std::string_view json) const;

 private:
  std::set<std::string, std::less<>> names_;
};

}  // namespace waypost
