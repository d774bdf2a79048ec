// Some mounts report a file as synced while it is only in a cache on this machine.
#pragma once

#include "io/file_system.hpp"

namespace waypost {

// Warns if `folder` is on such a mount, once for each folder in a process.
void warn_of_late_uploads(FileSystem& fs, const Path& folder);

}  // namespace waypost
