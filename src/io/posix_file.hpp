// File, on the operating system's descriptors.
#pragma once

#include "io/file_system.hpp"

namespace waypost {

std::unique_ptr<File> open_posix_file(const Path& path, OpenMode mode);
// See FileSystem::create_replacement.
std::unique_ptr<File> create_posix_replacement(const Path& path, const Path& replaced);

}  // namespace waypost
