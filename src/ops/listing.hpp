// What `waypost ls` knows about a folder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/inventory.hpp"
#include "foreign/describing.hpp"
#include "foreign/layouts/survey.hpp"

namespace waypost {

struct ListedCheckpoint {
  std::string name;
  std::vector<std::string> files;    // Relative to the folder.
  std::optional<std::int64_t> step;  // Nothing where it cannot be told.
  Metrics metrics;
  std::uint64_t size = 0;
  std::optional<double> time_s;  // Since the Unix epoch.
  // "ok", "abandoned", "damaged", "unreadable", "foreign" or "copy".
  std::string status;
  std::string problem;                // Why it is damaged, unreadable or foreign.
  std::vector<std::string> kept_for;  // In a run, empty if no rule keeps it.
  bool pinned = false;
  bool held = false;
  bool diverged = false;
  bool slim = false;
  std::optional<double> duration_s;  // From the start of its save until it was durable.
};

struct ListedSave : layouts::Logged {
  bool diverged = false;
  std::optional<double> duration_s{};
};

// The first of the diverged saves that the run ends with.
struct Divergence {
  std::int64_t step = 0;
  std::string tensor;
  std::optional<std::int64_t> last_good_step;  // Of those that can be resumed from.
};

struct Listing {
  bool is_run() const { return layout == "waypost"; }

  std::string layout = "waypost";
  std::vector<std::string> rules;
  std::vector<Best> best_rules;       // The one that the folder ranks by comes first.
  bool has_lasting_writer = false;    // Whether a job keeps the writer's lock between its saves.
  std::optional<std::string> metric;  // What `best` is by.
  std::optional<Mode> mode;
  std::vector<ListedCheckpoint> checkpoints;  // Oldest first.
  std::vector<std::string> ranked;            // The names that have a score, best first.
  std::optional<std::string> best;
  std::optional<std::string> latest;
  std::vector<ListedSave> history;
  std::optional<Divergence> divergence;
  std::vector<std::string> other_files;
  std::vector<ForeignItem> foreign;  // Those of `other_files` that are in a known format.
  std::vector<std::string> notes;    // What was assumed.
};

// A run, or any other folder of checkpoints. A `ranking` replaces the folder's own for `best`.
Listing list_folder(const Folder& folder, const std::optional<Best>& ranking = {});
// The same, but quicker, since it leaves out `history`, `foreign` and the holds.
Listing list_briefly(const Folder& folder, const std::optional<Best>& ranking);

}  // namespace waypost
