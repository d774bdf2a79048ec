// Tells formats apart by their contents.
#pragma once

#include "io/source.hpp"

namespace waypost {

enum class Format : std::uint8_t { TorchZip };

// Throws DamagedError, saying what the bytes are if they are no checkpoint.
Format detect_format(const Source& source);

// False too if it cannot be read.
bool is_checkpoint_file(FileSystem& fs, const Path& path);

}  // namespace waypost
