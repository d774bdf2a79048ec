// Plans a file in the zip format of torch.save.
#pragma once

#include <string>

#include "io/plan.hpp"

namespace waypost {

struct Document {
  Value root;
  std::string notes{};  // For whoever restores it. Stored beside the pickle, and checksummed.
  std::string info{};   // A pickle that describes the job that saved it. Stored likewise.
};

// `record` is what a catalog reads without parsing the rest. It is empty outside a catalog.
// The plan refers to the memory of the tensors. Throws UsageError or LimitError.
Plan plan_torch_file(const Document& document, std::string record = {});

}  // namespace waypost
