// Indexes a model that is split over several files, through the JSON that maps its keys to them.
#pragma once

#include <functional>

#include "format/index.hpp"

namespace waypost {

// `index_shard` is given names that stay below the folder of `source`.
Index index_shards(const Source& source, const std::function<Index(const Path&)>& index_shard);

}  // namespace waypost
