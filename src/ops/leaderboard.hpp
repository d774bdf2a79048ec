// What `waypost ls` knows about the runs below a folder. Looking changes nothing, and takes no
// lock.
#pragma once

#include "ops/config_table.hpp"
#include "ops/listing.hpp"

namespace waypost {

enum class RunState : std::uint8_t {
  Running,
  Closed,
  Killed,      // Its writer ended without closing it.
  Unknown,     // The program that saves there shows no sign of life between saves.
  Unreadable,  // Nothing else is known of it.
};

const char* state_text(RunState state);

struct ListedRun {
  Path path;
  RunState state = RunState::Unknown;
  std::string problem{};  // Why it is unreadable.
  Listing listing{};      // A brief one, whose `best` is by the leaderboard's ranking.
  FlatConfig config{};

  // These are null if there is none.
  const ListedCheckpoint* best() const;
  const ListedCheckpoint* latest() const;
  std::uint64_t size() const;
  std::size_t damaged() const;  // How many of its checkpoints are.
};

struct Leaderboard {
  // The best value of the ranking's metric among the run's checkpoints.
  std::optional<double> score_of(const ListedRun& run) const;

  std::optional<Best> ranking;
  std::vector<ListedRun> runs;           // Best first. Those without a score follow, in path order.
  std::vector<std::string> config_keys;  // Those that differ.
  std::vector<std::string> notes;
};

// What is left out is taken from the runs' Best rules. A mode needs a metric.
struct RankingRequest {
  std::optional<std::string> metric;
  std::optional<Mode> mode;
};

// The folder itself is never among the runs. Counts folders as its work. Throws UsageError if there
// are runs and they do not settle the mode of a given metric.
Leaderboard rank_runs(const Folder& folder, const RankingRequest& request);

// `list_folder`, but where the folder has runs, a subfolder that cannot be read is only a note.
Listing list_beside_runs(const Folder& folder, const std::optional<Best>& ranking,
                         const Leaderboard& board);

}  // namespace waypost
