#include "catalog/state/manifest.hpp"

#include "catalog/state/codec.hpp"
#include "io/durable.hpp"

namespace waypost {

std::optional<Record> read_manifest(FileSystem& fs, const Path& path) {
  return decode_record(checked_json(read_file(fs, path).value_or("")));
}

Producer manifest_producer(const Record& record) {
  return text_producer(checksummed_line(encode(record)));
}

}  // namespace waypost
