#include "ops/leaderboard.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <set>

#include "catalog/retention/ranking.hpp"
#include "catalog/state/occupants.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/run_search.hpp"
#include "io/progress.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

RunState state_of(const Folder& folder, const Listing& listing) {
  switch (observe_writer(folder)) {
    case WriterState::Alive:
      return RunState::Running;
    case WriterState::Killed:
      return RunState::Killed;
    default:
      return listing.has_lasting_writer ? RunState::Closed : RunState::Unknown;
  }
}

void read_run(FileSystem& fs, ListedRun& run, const std::optional<Best>& ranking) {
  const Folder folder{fs, run.path};
  try {
    run.listing = list_briefly(folder, ranking);
    run.state = state_of(folder, run.listing);
    run.config = read_flat_config(folder, run.listing);
  } catch (const Error& error) {
    run = {folder.path, RunState::Unreadable, error.what()};
  }
}

void read_runs(FileSystem& fs, const std::vector<ListedRun*>& runs,
               const std::optional<Best>& ranking) {
  expect_work(runs.size());
  std::atomic<std::size_t> unreported = 0;
  parallel_for(runs.size(), disk_threads(), [&](std::size_t task, std::size_t worker) {
    read_run(fs, *runs[task], ranking);
    ++unreported;
    if (worker == 0) {  // Only the caller's thread can show progress.
      finish_work(unreported.exchange(0));
    }
  });
  finish_work(unreported);
}

// As in "they have 'acc' and 'loss'".
std::string known_metrics_text(const std::vector<ListedRun>& runs) {
  std::set<std::string> known;
  for (const ListedRun& run : runs) {
    for (const ListedCheckpoint& row : run.listing.checkpoints) {
      for (const auto& metric : row.metrics) {
        known.insert(metric.first);
      }
    }
  }
  const std::vector<std::string> names(known.begin(), known.end());
  return names.empty() ? "they have no metrics" : "they have " + quote_some(names);
}

Mode mode_by_rules(const std::vector<ListedRun>& runs, const std::string& metric) {
  std::map<Mode, const ListedRun*> examples;
  for (const ListedRun& run : runs) {
    const auto& rules = run.listing.best_rules;
    if (const auto rule = std::ranges::find(rules, metric, &Best::metric); rule != rules.end()) {
      examples.emplace(rule->mode, &run);
    }
  }
  if (examples.empty()) {
    fail<UsageError>("none of the runs has a Best rule for {} ({}); add --mode min or --mode max",
                     quote(metric), known_metrics_text(runs));
  }
  if (examples.size() > 1) {
    fail<UsageError>(
        "{} keeps the lowest {}, but {} keeps the highest; add --mode min or --mode max",
        quote_path(examples[Mode::Min]->path), quote(metric),
        quote_path(examples[Mode::Max]->path));
  }
  return examples.begin()->first;
}

// The ranking that most runs have. Of equals, it is the one that comes first in path order.
std::optional<Best> commonest_ranking(Leaderboard& board) {
  std::vector<std::pair<Best, std::size_t>> counts;
  for (const ListedRun& run : board.runs) {
    if (run.listing.best_rules.empty()) {
      continue;
    }
    const Best& own = run.listing.best_rules.front();
    const Best rule(1, own.metric, own.mode);
    const auto same = std::ranges::find(counts, rule, &std::pair<Best, std::size_t>::first);
    ++(same == counts.end() ? counts.emplace_back(rule, 0) : *same).second;
  }
  std::ranges::stable_sort(counts, std::greater(), &std::pair<Best, std::size_t>::second);
  if (counts.size() > 1) {
    constexpr std::size_t kMostNamed = 4;
    std::vector<std::string> parts;
    for (const auto& [rule, count] : std::span(counts).first(std::min(counts.size(), kMostNamed))) {
      parts.push_back(compose("{} by {} ({})", count, quote(rule.metric), mode_text(rule.mode)));
    }
    board.notes.push_back(compose(
        "the runs rank differently: {}{}. The first is used; choose with --metric and --mode",
        fmt::join(parts, ", "), counts.size() > kMostNamed ? ", and others" : ""));
  }
  return counts.empty() ? std::nullopt : std::optional(counts.front().first);
}

void put_best_first(Leaderboard& board, const Best& ranking) {
  std::vector<Scored> scores;
  scores.reserve(board.runs.size());
  for (const ListedRun& run : board.runs) {
    scores.push_back({board.score_of(run).value_or(std::nan(""))});
  }
  std::vector<std::size_t> order = rank(scores, ranking.mode, false);
  if (order.empty()) {
    board.notes.push_back(compose("none of the runs has a value for {}; {}", quote(ranking.metric),
                                  known_metrics_text(board.runs)));
  }
  for (std::size_t at = 0; at < scores.size(); ++at) {
    if (std::isnan(scores[at].score)) {
      order.push_back(at);
    }
  }
  std::vector<ListedRun> ranked;
  ranked.reserve(order.size());
  for (const std::size_t at : order) {
    ranked.push_back(std::move(board.runs[at]));
  }
  board.runs = std::move(ranked);
}

const ListedCheckpoint* row_named(const Listing& listing, const std::optional<std::string>& name) {
  const auto& rows = listing.checkpoints;
  const auto found = name ? std::ranges::find(rows, *name, &ListedCheckpoint::name) : rows.end();
  return found == rows.end() ? nullptr : &*found;
}

}  // namespace

const char* state_text(RunState state) {
  constexpr std::array kTexts = {"running", "closed", "killed", "unknown", "unreadable"};
  return kTexts.at(static_cast<std::size_t>(state));
}

const ListedCheckpoint* ListedRun::best() const { return row_named(listing, listing.best); }

const ListedCheckpoint* ListedRun::latest() const { return row_named(listing, listing.latest); }

std::uint64_t ListedRun::size() const {
  std::uint64_t total = 0;
  for (const ListedCheckpoint& row : listing.checkpoints) {
    total += row.size;
  }
  return total;
}

std::size_t ListedRun::damaged() const {
  return static_cast<std::size_t>(
      std::ranges::count(listing.checkpoints, "damaged", &ListedCheckpoint::status));
}

std::optional<double> Leaderboard::score_of(const ListedRun& run) const {
  const ListedCheckpoint* best = run.best();
  const double score =
      best != nullptr && ranking ? waypost::score_of(best->metrics, *ranking) : std::nan("");
  return std::isnan(score) ? std::nullopt : std::optional(score);
}

Leaderboard rank_runs(const Folder& folder, const RankingRequest& request) {
  FoundRuns found = find_runs(folder);
  Leaderboard board;
  board.notes = std::move(found.passed_over);
  for (FoundRun& run : found.runs) {
    if (run.path != folder.path) {
      board.runs.push_back({std::move(run.path)});
    }
  }
  if (board.runs.empty()) {
    return board;
  }
  std::vector<ListedRun*> unread;
  std::ranges::transform(board.runs, std::back_inserter(unread), [](auto& run) { return &run; });
  if (request.metric && request.mode) {
    board.ranking = Best(1, *request.metric, *request.mode);
  } else {
    // Each run is first ranked by its own rule, and read again only if another is chosen.
    read_runs(folder.fs, unread, std::nullopt);
    board.ranking = request.metric
                        ? Best(1, *request.metric, mode_by_rules(board.runs, *request.metric))
                        : commonest_ranking(board);
    std::erase_if(unread, [&](const ListedRun* run) {
      return !board.ranking || (run->listing.metric == board.ranking->metric &&
                                run->listing.mode == board.ranking->mode);
    });
  }
  read_runs(folder.fs, unread, board.ranking);
  if (board.ranking) {
    put_best_first(board, *board.ranking);
  }
  std::vector<const FlatConfig*> configs;
  for (const ListedRun& run : board.runs) {
    configs.push_back(&run.config);
    if (run.listing.is_run() && !run.listing.notes.empty()) {  // Its bookkeeping is damaged.
      board.notes.push_back(run.listing.notes.front());
    }
  }
  board.config_keys = differing_keys(configs);
  return board;
}

Listing list_beside_runs(const Folder& folder, const std::optional<Best>& ranking,
                         const Leaderboard& board) {
  try {
    return list_folder(folder, ranking);
  } catch (const IoError& error) {
    if (board.runs.empty()) {
      throw;
    }
    Listing listing;
    listing.layout = layouts::kPlain.name;
    listing.notes.push_back(compose("the folder's own checkpoints are unknown: {}", error.what()));
    return listing;
  }
}

}  // namespace waypost
