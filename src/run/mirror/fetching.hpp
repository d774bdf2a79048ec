// Brings checkpoints back from a mirror: `to_fetch`, download, `check`, and `adopt`.
#pragma once

#include "run/mirror/mirror.hpp"
#include "waypost/run.hpp"

namespace waypost {

// Nothing if the folder has what `source` means. Throws DamagedError if only the mirror has any
// checkpoint that could serve, and all are damaged.
std::optional<Transfer> to_fetch(Mirror& mirror, const Selector& source);
// Where to download to; it does not exist yet. The next writer removes it after a crash.
Path new_download_folder(Mirror& mirror);
// Reads every byte of a download. Returns its damage, if any; the mirror's then no longer counts.
std::optional<std::string> check(Mirror& mirror, const Transfer& transfer, const Path& download);
// Moves a checked download into the folder, durably. What had its name is renamed.
void adopt(Mirror& mirror, const Transfer& transfer, const Path& download);

}  // namespace waypost
