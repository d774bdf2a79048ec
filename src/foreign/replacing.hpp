// Replaces a checkpoint's folder by another of the same name, which no single rename can do:
//   1. The old folder is set aside, under a hidden name that no clean-up removes.
//   2. The new folder is published.
//   3. Files that others had put in the old folder move to the new, and the old is removed.
// After a crash, `finish_replacing` undoes step 1 or takes step 3. The caller is the writer of the
// parent folder. All functions here throw IoError.
#pragma once

#include <functional>
#include <vector>

#include "io/file_system.hpp"

namespace waypost {

// `publish` makes `checkpoint` durably. There need not be an old one.
void replace_folder(FileSystem& fs, const Path& checkpoint, const std::function<void()>& publish);

// The checkpoints in `parent` of which an old folder is set aside.
std::vector<Path> being_replaced(FileSystem& fs, const Path& parent);
Path set_aside_path(const Path& checkpoint);
void finish_replacing(FileSystem& fs, const Path& checkpoint);

}  // namespace waypost
