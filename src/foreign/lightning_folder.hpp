// Chooses the file to resume from, in the folder of a Lightning ModelCheckpoint.
#pragma once

#include <optional>

#include "io/file_system.hpp"

namespace waypost {

// The sound file with the highest step that holds more than weights, or nothing in a new run.
// Reads every byte of it, changes nothing, and warns of what it passes over that may be newer.
// Throws DamagedError if damage leaves no such file, and UsageError if there are checkpoints that
// it cannot choose from for another reason, so that a run never starts over unnoticed.
std::optional<Path> newest_sound_lightning_checkpoint(FileSystem& fs, const Path& path);

}  // namespace waypost
