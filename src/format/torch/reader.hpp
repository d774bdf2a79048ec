// Indexes a file in the zip format of torch.save.
#pragma once

#include "format/index.hpp"

namespace waypost {

// `check` compares the checksums of the records that are read on the way.
Index index_torch_zip(const std::shared_ptr<const Source>& source, bool check);

}  // namespace waypost
