// Plans a zip file with a trailer.
#pragma once

#include <string>
#include <vector>

#include "io/plan.hpp"

namespace waypost {

struct ZipInput {
  std::string name;
  Tensor contents;
};

// Gives the last word on an entry's contents, of the same size, once all parts are checksummed.
using LateContents = std::function<std::string()>;

// The digest entry is added at the end. `first` may amend the first entry, whose bytes are then
// written again.
Plan plan_zip(std::vector<ZipInput> inputs, LateContents first = {});

}  // namespace waypost
