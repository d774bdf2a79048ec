// All the checkpoints in a folder: the catalog's, and another program's that are not taken in yet.
#pragma once

#include "catalog/inventory.hpp"

namespace waypost {

struct HeldFile {
  std::string name;
  Path path;           // Elsewhere than its name, for a moment after a commit.
  bool intact = true;  // It is there, and is that save's, as far as its size and end tell.
};

struct FolderCheckpoint {
  std::string name;
  std::vector<HeldFile> files{};
  std::optional<std::int64_t> step{};
  Metrics metrics{};
  std::uint64_t commit = 0;  // 0 until it is taken in.
  EntryStatus status = EntryStatus::Current;
  std::string problem{};
  bool old = false;       // Another program wrote it.
  bool was_best = false;  // By that program's word, until it is taken in.
  bool pinned = false;
};

struct FolderCheckpoints {
  std::vector<FolderCheckpoint> checkpoints;  // Oldest first, which puts those not taken in last.
  std::optional<Mode> mode;  // In which they were ranked so far, if that can be told.
};

// Whether to read the end of each member. Without that, `intact` goes by what the last scan saw.
enum class Members : std::uint8_t { Check, Trust };

// Changes nothing, and takes no lock. The score of an old checkpoint is also given under the name
// that the convention ranks by. Throws IoError.
FolderCheckpoints list_holdings(const Inventory& inventory, const Convention& convention,
                                Members members);

}  // namespace waypost
