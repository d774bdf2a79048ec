// Indexes a file in the format that torch.save wrote before 1.6: five pickles, then the storages.
#pragma once

#include "format/index.hpp"

namespace waypost {

Index index_torch_legacy(const std::shared_ptr<const Source>& source);

}  // namespace waypost
