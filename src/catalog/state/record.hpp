// What the catalog stores. A record is what a checkpoint says about itself, and the catalog is
// rebuilt from the records alone. The settings and the journal's events lie under `.waypost`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "catalog/state/name_filter.hpp"
#include "waypost/checkpoint.hpp"
#include "waypost/keep.hpp"

namespace waypost {

struct CommitRange {
  std::uint64_t first = 0;
  std::uint64_t last = 0;
};

// Where a save stands in the run's history.
struct Lineage {
  std::uint64_t parent = 0;  // The commit that was last resumed or saved; 0 for none.
  // Commits that rewinds have left behind. Each record has them all, so that this holds when the
  // checkpoints in between are gone.
  std::vector<CommitRange> abandoned{};

  bool abandons(std::uint64_t commit) const {
    for (const CommitRange& range : abandoned) {
      if (commit >= range.first && commit <= range.last) {
        return true;
      }
    }
    return false;
  }
};

// One file of a checkpoint that has several.
struct Member {
  std::string name;
  std::uint64_t size = 0;
  std::string checksum;  // Of the whole file, but for the two cases below.
  // A Waypost file has checksums of its own, and `checksum` is the one that ends it.
  bool has_trailer = false;
  std::string scratch{};  // Its hidden name, if it has one until it is moved into place.
  bool imported = false;  // Another program wrote it, and `checksum` covers only its end.

  bool operator==(const Member&) const = default;
};

// The step of a checkpoint that has none, in a folder with a Convention.
inline constexpr std::int64_t kNoStep = -1;

struct Record {
  std::string run_id;
  std::string name;          // A file under another name is a copy.
  std::uint64_t commit = 0;  // From 1.
  Lineage lineage;
  std::int64_t step = 0;
  Metrics metrics;
  std::int64_t time_us = 0;  // Since the Unix epoch.
  bool pinned = false;       // When saved.
  std::vector<KeepRule> rules;
  std::vector<Member> members;  // Empty if the record lies in the checkpoint's only file.
  // The trained tensors that have held NaN since the run's first save. Nothing if nobody searched
  // this one.
  std::optional<NameFilter> nan_at_start{};
  std::string nan_tensor{};         // The first other one that holds NaN, if there is one.
  std::vector<std::string> slim{};  // The entries that it has left, sorted. Empty if it is whole.

  bool has_diverged() const { return !nan_tensor.empty(); }
  bool is_slim() const { return !slim.empty(); }
  bool is_imported() const { return !members.empty() && members.front().imported; }
};

// How a folder that keeps another program's file names differs from a run.
struct Convention {
  std::string layout{};           // Names that program, for the layer above. Empty in a run.
  std::optional<Best> ranking{};  // What is best, even where no rule keeps by it.
  bool later_step_wins = false;   // Otherwise a tie goes to the earlier save.

  bool operator==(const Convention&) const = default;
};

// The last writer's choices, for processes that only look or prune. The next writer has its own.
struct Settings {
  std::string run_id;
  std::string filename;
  std::string best_link;  // Empty for no link.
  std::string latest_link;
  std::vector<KeepRule> rules;
  Convention convention{};

  bool operator==(const Settings&) const = default;
};

// One line of the journal.
struct Event {
  enum class Type : std::uint8_t {
    Saved,     // `record`, `size` and `duration_s`.
    Damaged,   // The name in `record`, and `problem`. Holds while `size` and `modified_ns` do.
    Reported,  // The run id, commit number and late metrics in `record`.
    Shared,    // Makes release 0.1 refuse the folder. From here on there may be additions.
    // Until a save follows the commit in `record`, the run goes on with the lineage in there.
    Rewound,
  };

  Type type = Type::Saved;
  Record record;
  std::uint64_t size = 0;
  std::int64_t modified_ns = 0;
  std::string problem{};
  std::uint64_t order = 0;  // Of a report, finding or rewind: above that of every one before it.
  std::optional<double> duration_s{};  // From the start of the save until it was durable.
};

}  // namespace waypost
