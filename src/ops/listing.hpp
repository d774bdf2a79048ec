// What `waypost ls` knows about a folder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/inventory.hpp"

namespace waypost {

struct ListedCheckpoint {
  std::string name;
  std::optional<std::int64_t> step;  // Nothing where it cannot be told.
  Metrics metrics;
  std::uint64_t size = 0;
  std::optional<double> time_s;       // Since the Unix epoch.
  std::string status;                 // "ok", "abandoned", "damaged" or "copy".
  std::string problem;                // Why it is damaged.
  std::vector<std::string> kept_for;  // Empty if the next save retires it.
  bool pinned = false;
};

struct Listing {
  std::vector<std::string> rules;
  std::optional<Best> ranking;
  std::vector<ListedCheckpoint> checkpoints;  // Oldest first.
  std::optional<std::string> best;
  std::optional<std::string> latest;
  std::vector<Checkpoint> history;
  std::vector<std::string> other_files;
};

// Reads records only, and so finds truncation but not changed bytes.
Listing list_run(const Inventory& inventory);

}  // namespace waypost
