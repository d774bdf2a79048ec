// Decides which checkpoints go to a mirror, and which leave it.
#pragma once

#include "run/mirror/mirror.hpp"

namespace waypost {

// What the rules keep and the mirror lacks, newest first.
std::vector<Transfer> missing(Mirror& mirror);
// Reads every byte of the folder's copy, unless that was done. Warns if it is damaged.
bool is_fit_to_send(Mirror& mirror, const Transfer& transfer);
// After an upload and a scan: whether the mirror now holds it.
bool confirm(Mirror& mirror, const Transfer& transfer);

// What to remove from the mirror; or else a successor to download and `check`, before asking again.
std::pair<std::vector<Transfer>, std::optional<Transfer>> retirement(Mirror& mirror);
// After that: the folder's slim checkpoints that the mirror has whole, and by its own plan need
// not.
std::vector<Transfer> to_replace_by_slim(Mirror& mirror);

}  // namespace waypost
