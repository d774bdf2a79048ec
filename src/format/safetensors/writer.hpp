// Plans a safetensors file, with checksums in its metadata.
#pragma once

#include "io/plan.hpp"

namespace waypost {

// `root` must be a Dict of names and plain tensors; otherwise throws UsageError, naming the key.
// The format cannot alias, so a tied tensor is written under each name, and tied again on loading.
// The plan needs a concurrent Sink, as the header is finished last.
Plan plan_safetensors(const Value& root);

}  // namespace waypost
