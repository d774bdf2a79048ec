// File, on the operating system's descriptors.
#pragma once

#include "io/file_system.hpp"

namespace waypost {

std::unique_ptr<File> open_posix_file(const Path& path, OpenMode mode);

}  // namespace waypost
