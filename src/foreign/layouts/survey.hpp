// The checkpoints in a folder that another program wrote. Changes nothing, and reads no weights.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "catalog/folder.hpp"
#include "waypost/checkpoint.hpp"
#include "waypost/keep.hpp"

namespace waypost::layouts {

struct Found {
  std::string id;                  // The name of its file or folder, or what its files share.
  std::vector<std::string> files;  // Relative to the surveyed folder.
  std::optional<std::int64_t> step;
  Metrics metrics;
  std::uint64_t size = 0;
  std::int64_t modified_ns = 0;
  std::string problem;      // Unless it is empty, this is never best or latest.
  bool unreadable = false;  // The problem is a permission or a limit, and not damage.
  bool foreign = false;     // The problem is only that a file is in another program's format.
  bool partial = false;     // The problem is only that it lacks files which others have.
  bool was_best = false;    // The program is known to have saved it as a new best.

  bool is_sound() const { return problem.empty(); }
  // Whether the problem is worse than a foreign file, which must never hide such a problem.
  bool has_fault() const { return !is_sound() && !foreign; }
};

struct Logged {
  std::int64_t step = 0;
  Metrics metrics;
};

// What the folder does not tell is left empty.
struct Survey {
  std::string layout;
  std::vector<Found> checkpoints;     // By step; those without one come last.
  std::vector<Found> strays;          // Named in the same way, but some other model's.
  std::optional<std::string> metric;  // What the program ranked by.
  std::optional<Mode> mode;
  std::string ranking_note;         // What was assumed in ranking.
  std::optional<std::string> best;  // An id, as is `latest`.
  std::optional<std::string> latest;
  std::vector<std::string> ranked;  // The ids of the sound ones that have a score, best first.
  std::vector<Logged> history;      // Oldest first.
  std::vector<std::string> other_files;
  std::vector<std::string> notes;  // What else was assumed, and why something is unknown.
};

// Tells the layout by names and contents; any folder is at least "plain". A `ranking` replaces
// the program's own. NaN is never best. Throws IoError.
Survey survey_folder(const Folder& folder, const std::optional<Best>& ranking = {});

// For a caller who knows the layout. Throws UsageError if there is none of that name.
Survey survey_as(std::string_view layout, const Folder& folder,
                 const std::optional<Best>& ranking = {});

// The step and metrics that a checkpoint's id tells in a layout, if that goes by ids alone.
Found describe_as(std::string_view layout, std::string_view id);

}  // namespace waypost::layouts
