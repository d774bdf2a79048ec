// Finds where a torch file ends, in a stream that may hold more after it.
#pragma once

#include <vector>

#include "io/source.hpp"

namespace waypost {

// Returns the size of the torch file that the stream starts with. If it starts with anything else,
// or with a file too damaged to tell, returns the size of the whole stream.
std::uint64_t first_file_size(const Source& stream);

// Returns the zip files that the stream consists of, one after another. Returns none unless there
// are at least two, and nothing else.
std::vector<std::shared_ptr<const Source>> split_into_zip_files(
    const std::shared_ptr<const Source>& stream);

}  // namespace waypost
