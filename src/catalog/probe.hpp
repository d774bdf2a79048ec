// Finds out when a folder is opened, and not at the first save an hour later, whether saves can
// work there. A probe makes the calls of a save on a small hidden file, and then removes that file.
//
// To refuse a folder is to throw an IoError that says what the file system lacks, and what to do.
// A full disk is never refused, since a run must still open there to resume.
#pragma once

#include "catalog/folder.hpp"

namespace waypost {

// Whether the writer can be given a mirror, which is the best remedy for a folder that is refused.
enum class Mirroring : std::uint8_t { Possible, Impossible };

// For use before the folder is claimed, whose locks would fail there with no explanation. Returns
// false if it cannot tell yet: the disk is full, or a writer took the hidden file for a leftover.
[[nodiscard]] bool probe_before_claiming(const Folder& folder, Mirroring mirroring);

// For the writer, once leftovers are gone. Warns if the disk is full.
void probe_as_writer(const Folder& folder, Mirroring mirroring);

// A folder that is renamed to commit it is read afterwards, and one that is retired is only
// removed.
enum class FolderRename : std::uint8_t { ToCommit, ToRetire };

// For a writer whose checkpoints are folders.
void probe_renaming_folders(const Folder& folder, FolderRename purpose, Mirroring mirroring);

}  // namespace waypost
