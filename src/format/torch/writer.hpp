// Plans a file in the zip format of torch.save.
#pragma once

#include <string>

#include "format/zip/writer.hpp"

namespace waypost {

struct Document {
  Value root;
  std::string notes{};  // For whoever restores it. Stored beside the pickle, and checksummed.
  std::string info{};   // A pickle that describes the job that saved it. Stored likewise.
  // The dotted paths of the trained tensors, or of containers of them. This is not stored.
  std::vector<std::string> trained{};
};

// `record` is what a catalog reads without parsing the rest. It is empty outside a catalog.
// The plan refers to the memory of the tensors. Throws UsageError or LimitError.
Plan plan_torch_file(const Document& document, std::string record = {},
                     LateContents final_record = {});

// The same for values from a file's index. Each storage stays one record, whole, so that its bytes
// are asked for once and in order.
Plan plan_torch_copy(const Document& document, std::string record);

}  // namespace waypost
