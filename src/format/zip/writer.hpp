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

// The digest entry is added at the end.
Plan plan_zip(std::vector<ZipInput> inputs);

}  // namespace waypost
