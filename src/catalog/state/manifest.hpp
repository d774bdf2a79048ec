// A record as a file of its own, for a checkpoint that has several.
#pragma once

#include "catalog/state/record.hpp"
#include "io/sink.hpp"

namespace waypost {

// Nothing if it is missing or unsound. Throws IoError.
std::optional<Record> read_manifest(FileSystem& fs, const Path& path);

Producer manifest_producer(const Record& record);

}  // namespace waypost
