// Indexes a safetensors file.
#pragma once

#include "format/index.hpp"

namespace waypost {

// `check` compares the header with its checksum, if it has one.
Index index_safetensors(const std::shared_ptr<const Source>& source, bool check);

}  // namespace waypost
