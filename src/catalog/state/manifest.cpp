#include "catalog/state/manifest.hpp"

#include "catalog/state/codec.hpp"
#include "io/durable.hpp"

namespace waypost {

std::optional<Record> read_manifest(FileSystem& fs, const Path& path) {
  return decode_record(checked_json(read_file(fs, path).value_or("")));
}

std::vector<Member> members_in(FileSystem& fs, const Path& manifest) {
  return read_manifest(fs, manifest).value_or(Record()).members;
}

// With the dot of a scratch name this begins with two, as no manifest's that is being written does.
Path retired_manifest_path(const Folder& folder) {
  return scratch_path(folder.groups() / ".retired", Scratch::Catalog);
}

bool is_retired_manifest(const Folder& folder, const Path& path) {
  return path.parent_path() == folder.groups() && path.filename().native().starts_with("..retired");
}

Producer manifest_producer(const Record& record) {
  return text_producer(checksummed_line(encode(record)));
}

}  // namespace waypost
