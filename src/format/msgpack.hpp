// Recognizes MessagePack, in which Flax stores a tree of arrays. The format has no magic number, so
// the only sign of it is that the sizes of its values add up to the size of the file.
#pragma once

#include "io/source.hpp"

namespace waypost {

// Whether the source is exactly one map that is not empty. Reads only the headers of the values.
// Throws IoError.
bool is_msgpack_map(const Source& source);

}  // namespace waypost
