// Plans a zip file in which some records are whole planned files.
#pragma once

#include "format/zip/writer.hpp"

namespace waypost {

struct NestedFile {
  std::string name;
  Plan plan;  // Its framing has no `head`.
};

// The files follow the inputs. Their tensors stay parts of the plan, so each is still copied and
// checksummed once.
Plan plan_nested_zip(std::vector<ZipInput> inputs, std::vector<NestedFile> files);

}  // namespace waypost
