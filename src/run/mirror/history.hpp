// Keeps the history, the late metrics and the pins of a folder and its mirror in step.
#pragma once

#include "run/mirror/mirror.hpp"

namespace waypost {

// Copies the mirror's history and pins into the folder's, so that no commit number is used twice.
// If the mirror is ahead, that is only safe when `resuming`: otherwise it returns false, and the
// mirror must be left alone. Throws MismatchError if the two conflict.
bool reconcile(Mirror& mirror, bool resuming);

// Brings the mirror's settings, history and pins up to date, and clears up after a crash.
Chores chores(Mirror& mirror);

// The steps whose late metrics the mirror lacks.
std::vector<std::int64_t> unreported(Mirror& mirror);

}  // namespace waypost
