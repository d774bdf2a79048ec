#include "leaderboard_output.hpp"

#include <algorithm>
#include <set>

#include "catalog/retention/ranking.hpp"
#include "terminal.hpp"
#include "value/describe.hpp"
#include "value_json.hpp"

namespace waypost::cli {
namespace {

constexpr std::size_t kMostConfigColumns = 6;

std::string name_of(const ListedRun& run, const Path& folder) {
  return run.path.lexically_relative(folder);
}

Table::Cell state_cell(const ListedRun& run) {
  const std::string text = run.state == RunState::Unknown ? "?" : state_text(run.state);
  const std::string trouble = (run.listing.divergence ? ", diverged" : "") +
                              (run.damaged() > 0 ? compose(", {} damaged", run.damaged()) : "");
  if (!trouble.empty()) {
    return {text + trouble, Colour::Red};
  }
  switch (run.state) {
    case RunState::Running:
      return {text, Colour::Green};
    case RunState::Killed:
      return {text, Colour::Yellow};
    case RunState::Unreadable:
      return {text, Colour::Red};
    default:
      return {text};
  }
}

std::string step_text(const ListedCheckpoint* row) {
  return row == nullptr ? "-" : row->step ? std::to_string(*row->step) : "?";
}

// A key that has another value in nearly every run, such as a name or a seed, tells the least.
std::vector<std::string> config_columns(const Leaderboard& board) {
  std::vector<std::string> keys = board.config_keys;
  if (keys.size() <= kMostConfigColumns) {
    return keys;
  }
  std::map<std::string, std::size_t> variety;
  for (const std::string& key : keys) {
    std::set<std::string> values;
    std::size_t lacking = 0;
    for (const ListedRun& run : board.runs) {
      const auto value = run.config.find(key);
      if (value == run.config.end()) {
        ++lacking;
      } else {
        values.insert(value_text(value->second));
      }
    }
    variety[key] = values.size() + lacking;
  }
  std::ranges::stable_sort(keys, {}, [&](const std::string& key) { return variety[key]; });
  keys.resize(kMostConfigColumns);
  std::ranges::sort(keys);
  return keys;
}

void print_runs(const Path& folder, const Leaderboard& board, std::span<const std::string> keys) {
  std::vector<std::string> titles = {"RUN"};
  if (board.ranking) {
    titles.insert(titles.end(), {board.ranking->metric, "STEP"});
  }
  titles.insert(titles.end(), {"LATEST", "SIZE", "STATE"});
  Table table("l" + std::string(titles.size() - 2, 'r') + std::string(1 + keys.size(), 'l'));
  titles.insert(titles.end(), keys.begin(), keys.end());
  std::vector<Table::Cell> heading;
  heading.reserve(titles.size());
  for (const std::string& title : titles) {
    heading.push_back({title, Colour::Bold});
  }
  table.add(std::move(heading));
  for (const ListedRun& run : board.runs) {
    std::vector<Table::Cell> cells = {{name_of(run, folder)}};
    if (board.ranking) {
      const auto score = board.score_of(run);
      cells.push_back({score ? compose("{:.5g}", *score) : "-"});
      cells.push_back({step_text(score ? run.best() : nullptr)});
    }
    cells.push_back({step_text(run.latest())});
    cells.push_back({run.state == RunState::Unreadable ? "?" : size_text(run.size())});
    cells.push_back(state_cell(run));
    for (const std::string& key : keys) {
      const auto value = run.config.find(key);
      cells.push_back({value == run.config.end() ? "-" : value_text(value->second)});
    }
    table.add(std::move(cells));
  }
  table.print();
}

Json row_json(const ListedRun& run, const ListedCheckpoint* row) {
  if (row == nullptr) {
    return {};
  }
  return {{"name", row->name},
          {"path", (run.path / row->name).native()},
          {"step", or_null(row->step)},
          {"metrics", metrics_json(row->metrics)},
          {"time", or_null(row->time_s)}};
}

Json run_json(const Path& folder, const Leaderboard& board, const ListedRun& run) {
  const bool is_readable = run.state != RunState::Unreadable;
  const auto score = board.score_of(run);
  const ListedCheckpoint* best = score ? run.best() : nullptr;
  Json config = Json::object();
  for (const auto& [key, value] : run.config) {
    if (std::ranges::binary_search(board.config_keys, key)) {
      config[key] = plain_json(value);
    }
  }
  return {{"name", name_of(run, folder)},
          {"path", run.path.native()},
          {"layout", is_readable ? Json(run.listing.layout) : Json()},
          {"score", score ? number_json(*score) : Json()},
          {"step", best != nullptr ? or_null(best->step) : Json()},
          {"size", is_readable ? Json(run.size()) : Json()},
          {"state", state_text(run.state)},
          {"diverged", run.listing.divergence.has_value()},
          {"problem", is_readable ? Json() : Json(run.problem)},
          {"count", run.listing.checkpoints.size()},
          {"damaged", run.damaged()},
          {"best", row_json(run, best)},
          {"latest", row_json(run, run.latest())},
          {"config", std::move(config)}};
}

}  // namespace

void print_leaderboard(const std::string& shown, const Path& folder, const Leaderboard& board) {
  std::uint64_t total = 0;
  for (const ListedRun& run : board.runs) {
    total += run.size();
  }
  std::string summary =
      compose("{}: {}, {}", shown, count_text(board.runs.size(), "run"), size_text(total));
  if (board.ranking) {
    summary += compose("; best by {} ({})", board.ranking->metric, mode_text(board.ranking->mode));
  }
  print_line(printable(summary));
  const std::vector<std::string> keys = config_columns(board);
  print_runs(folder, board, keys);
  for (const ListedRun& run : board.runs) {
    if (run.state == RunState::Unreadable) {
      print_line(
          paint(compose("note: {} is unreadable: {}", quote(name_of(run, folder)), run.problem),
                Colour::Yellow));
    }
  }
  for (const std::string& note : board.notes) {
    print_line(paint("note: " + note, Colour::Yellow));
  }
  if (!board.ranking) {
    print_line(paint("to rank them, give --metric and --mode", Colour::Dim));
  }
  if (const std::size_t hidden = board.config_keys.size() - keys.size(); hidden > 0) {
    print_line(paint(count_text(hidden, "more config key") + "; see --json", Colour::Dim));
  }
}

void add_leaderboard_json(Json& json, const Path& folder, const Leaderboard& board) {
  Json ranking;
  if (board.ranking) {
    ranking = {{"metric", board.ranking->metric}, {"mode", mode_text(board.ranking->mode)}};
    if (json["checkpoints"].empty()) {  // Otherwise these two are about those.
      json.update(ranking);
    }
  }
  for (const std::string& note : board.notes) {
    json["notes"].push_back(note);
  }
  Json runs = Json::array();
  for (const ListedRun& run : board.runs) {
    runs.push_back(run_json(folder, board, run));
  }
  json["runs_ranked_by"] = std::move(ranking);
  json["config_keys"] = board.config_keys;
  json["runs"] = std::move(runs);
}

}  // namespace waypost::cli
