// All the checkpoints in a compat class's folder: the catalog's, and those that the original helper
// left there, which are old. The class imports the old ones at its first save.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

struct CheckpointMember {
  std::string name;
  Path path;           // For a moment after a commit, the file has a hidden name.
  bool intact = true;  // It is there, and is that save's, as far as its size and end tell.
};

struct FolderCheckpoint {
  std::string name;
  std::vector<CheckpointMember> files{};
  std::optional<std::int64_t> step{};
  Metrics metrics{};
  std::uint64_t commit = 0;  // 0 until it is imported.
  EntryStatus status = EntryStatus::Current;
  bool old = false;
  bool was_best =
      false;  // The original helper saved it as a new best. Known only until the import.
  bool pinned = false;

  bool awaits_import() const { return commit == 0 && status == EntryStatus::Current; }
};

struct CompatListing {
  std::vector<FolderCheckpoint> checkpoints;  // Oldest first, with those that await import last.
  std::optional<Mode> mode;  // In which they were ranked so far, if that can be told.
};

// Whether to read the end of each member. Without that, `intact` goes by what the last scan saw.
enum class Members : std::uint8_t { Check, Trust };

// Changes nothing, and takes no lock. The score of an old checkpoint is also given under the name
// that the convention ranks by. Throws IoError.
CompatListing list_compat_folder(const Inventory& inventory, const Convention& convention,
                                 Members members);
// Scans the folder, and checks the members. A missing folder is empty.
CompatListing list_compat_folder(FileSystem& fs, const Path& path, const Convention& convention);

}  // namespace waypost
