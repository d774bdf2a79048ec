// A manifest is a record as a file of its own, for a checkpoint that has several.
//
// A group's manifest lies in `.waypost/groups`. To retire the group, its manifest is given a hidden
// name there, and stays as the list of what to remove until the members are gone.
#pragma once

#include "catalog/folder.hpp"
#include "catalog/state/record.hpp"
#include "io/sink.hpp"

namespace waypost {

// Nothing if it is missing or unsound. Throws IoError.
std::optional<Record> read_manifest(FileSystem& fs, const Path& path);
// Empty in that case.
std::vector<Member> members_in(FileSystem& fs, const Path& manifest);

Producer manifest_producer(const Record& record);

// A new hidden name for a group's manifest.
Path retired_manifest_path(const Folder& folder);
bool is_retired_manifest(const Folder& folder, const Path& path);

}  // namespace waypost
