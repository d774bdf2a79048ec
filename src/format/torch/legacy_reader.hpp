// Indexes a file in the format that torch.save wrote before 1.6: five pickles, then the storages.
#pragma once

#include "format/index.hpp"

namespace waypost {

Index index_torch_legacy(const std::shared_ptr<const Source>& source);

// Returns the size that the pickles at the start of `source` give their file.
std::uint64_t legacy_file_size(const Source& source);

}  // namespace waypost
