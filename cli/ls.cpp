#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "catalog/retention/ranking.hpp"
#include "command.hpp"
#include "foreign_output.hpp"
#include "json_output.hpp"
#include "leaderboard_output.hpp"
#include "ops/listing.hpp"
#include "progress.hpp"
#include "terminal.hpp"
#include "waypost/pending.hpp"

namespace waypost::cli {
namespace {

constexpr std::size_t kMostMetricColumns = 4;

// The metric that ranks comes first, and then the losses.
template <class Row>
std::vector<std::string> metric_names(const Listing& listing, const std::vector<Row>& rows) {
  std::set<std::string> all;
  for (const Row& row : rows) {
    for (const auto& metric : row.metrics) {
      all.insert(metric.first);
    }
  }
  std::vector<std::string> names(all.begin(), all.end());
  std::stable_partition(names.begin(), names.end(),
                        [](const std::string& name) { return name.ends_with("loss"); });
  std::stable_partition(names.begin(), names.end(),
                        [&](const std::string& name) { return listing.metric == name; });
  return names;
}

Table::Cell kept_cell(const Listing& listing, const ListedCheckpoint& row) {
  if (row.status == "damaged" || row.status == "unreadable") {
    return {row.status + ": " + row.problem, Colour::Red};
  }
  if (row.status == "foreign") {
    return {row.status + ": " + row.problem, Colour::Yellow};
  }
  if (!listing.is_run()) {
    return {row.status};
  }
  if (row.kept_for.empty()) {
    return {"(no rule keeps it)", Colour::Dim};
  }
  return {compose("{}", fmt::join(row.kept_for, ", ")),
          row.status == "ok" ? Colour::None : Colour::Yellow};
}

void print_table(const Listing& listing, std::span<const std::string> metrics) {
  const double now = Seconds(std::chrono::system_clock::now().time_since_epoch()).count();
  Table table("lr" + std::string(metrics.size(), 'r') + "rrll");
  std::vector<Table::Cell> heading = {{"NAME", Colour::Bold}, {"STEP", Colour::Bold}};
  for (const std::string& metric : metrics) {
    heading.push_back({metric, Colour::Bold});
  }
  for (const char* title : {"SIZE", "AGE", listing.is_run() ? "KEPT FOR" : "STATUS"}) {
    heading.push_back({title, Colour::Bold});
  }
  table.add(std::move(heading));
  const char* absent = listing.is_run() ? "-" : "?";
  for (const ListedCheckpoint& row : listing.checkpoints) {
    std::vector<Table::Cell> cells = {{row.name}, {row.step ? std::to_string(*row.step) : "?"}};
    for (const std::string& metric : metrics) {
      const auto value = row.metrics.find(metric);
      cells.push_back({value == row.metrics.end() ? absent : compose("{:.5g}", value->second)});
    }
    const bool best = row.name == listing.best;
    const bool latest = row.name == listing.latest;
    cells.push_back({size_text(row.size)});
    cells.push_back({row.time_s ? age_text(now - *row.time_s) : "?"});
    cells.push_back(kept_cell(listing, row));
    cells.back().text += row.slim ? " (slim)" : "";
    if (row.diverged) {
      cells.back() = {cells.back().text + " (diverged)", Colour::Red};
    }
    cells.push_back({best && latest ? "<- best, latest"
                     : best         ? "<- best"
                     : latest       ? "<- latest"
                                    : "",
                     Colour::Green});
    table.add(std::move(cells));
  }
  table.print();
}

void print_history(const Listing& listing) {
  std::vector<std::string> metrics = metric_names(listing, listing.history);
  std::erase(metrics, "epoch");  // It only counts up.
  metrics.resize(std::min(metrics.size(), kMostMetricColumns));
  Table table("lll");
  for (const std::string& metric : metrics) {
    std::vector<double> values;
    for (const auto& save : listing.history) {
      if (const auto value = save.metrics.find(metric); value != save.metrics.end()) {
        values.push_back(value->second);
      }
    }
    if (values.size() > 1) {
      table.add({{metric},
                 {sparkline(values, 40)},
                 {compose("{:.5g} to {:.5g} over {} {}", values.front(), values.back(),
                          values.size(), listing.is_run() ? "saves" : "values"),
                  Colour::Dim}});
    }
  }
  table.print();
}

// Another program's folder may not say which is best or latest.
std::string layout_text(const Listing& listing) {
  std::string text = compose("; {} layout", listing.layout);
  if (listing.checkpoints.empty()) {
    return text;
  }
  if (!listing.best) {
    text += "; best ?";
  } else if (listing.metric) {
    text += compose("; best by {} ({})", *listing.metric,
                    listing.mode ? mode_text(*listing.mode) : "min or max ?");
  }
  return listing.latest ? text : text + "; latest ?";
}

void print_listing(const std::string& path, const Listing& listing) {
  std::vector<std::string> metrics = metric_names(listing, listing.checkpoints);
  const std::size_t hidden = metrics.size() - std::min(metrics.size(), kMostMetricColumns);
  metrics.resize(metrics.size() - hidden);
  std::uint64_t total = 0;
  for (const ListedCheckpoint& row : listing.checkpoints) {
    total += row.size;
  }
  std::string summary = compose(
      "{}: {}, {}", path, count_text(listing.checkpoints.size(), "checkpoint"), size_text(total));
  if (!listing.rules.empty()) {
    summary += compose("; keeps {}", fmt::join(listing.rules, ", "));
  }
  print_line(printable(listing.is_run() ? summary : summary + layout_text(listing)));
  if (!listing.checkpoints.empty()) {
    print_table(listing, metrics);
    print_history(listing);
  }
  if (const auto& found = listing.divergence) {
    print_line(
        paint(compose("diverged at step {}: {} holds NaN; the last good step is {}", found->step,
                      quote(found->tensor),
                      found->last_good_step ? std::to_string(*found->last_good_step) : "gone"),
              Colour::Red));
  }
  for (const std::string& note : listing.notes) {
    print_line(paint("note: " + note, Colour::Yellow));
  }
  if (!listing.is_run() && !listing.best && !metrics.empty()) {
    print_line(paint("to rank them, give --metric and --mode", Colour::Dim));
  }
  if (hidden > 0) {
    print_line(paint(count_text(hidden, "more metric") + "; see --json", Colour::Dim));
  }
  if (!listing.other_files.empty()) {
    print_line(paint("other files: " + quote_some(listing.other_files), Colour::Dim));
  }
  print_foreign(listing.foreign);
}

// Files that only share a suffix have no one path.
bool has_path(const ListedCheckpoint& row) {
  return row.files.empty() || row.files.front() == row.name ||
         row.files.front().starts_with(row.name + "/");
}

Json listing_json(const Path& path, const Listing& listing) {
  Json checkpoints = Json::array();
  for (const ListedCheckpoint& row : listing.checkpoints) {
    checkpoints.push_back(
        {{"name", row.name},
         {"path", listing.is_run() || has_path(row) ? Json((path / row.name).native()) : Json()},
         {"files", row.files},
         {"step", or_null(row.step)},
         {"metrics", metrics_json(row.metrics)},
         {"size", row.size},
         {"time", or_null(row.time_s)},
         {"status", row.status},
         {"problem", row.problem.empty() ? Json() : Json(row.problem)},
         {"pinned", row.pinned},
         {"held", row.held},
         {"diverged", row.diverged},
         {"slim", row.slim},
         {"duration", or_null(row.duration_s)},
         {"kept_for", row.kept_for}});
  }
  Json history = Json::array();
  for (const auto& save : listing.history) {
    history.push_back({{"step", save.step},
                       {"metrics", metrics_json(save.metrics)},
                       {"diverged", save.diverged},
                       {"duration", or_null(save.duration_s)}});
  }
  return {{"path", path.native()},
          {"layout", listing.layout},
          {"rules", listing.rules},
          {"metric", or_null(listing.metric)},
          {"mode", listing.mode ? Json(mode_text(*listing.mode)) : Json()},
          {"best", or_null(listing.best)},
          {"latest", or_null(listing.latest)},
          {"diverged_at", listing.divergence ? Json(listing.divergence->step) : Json()},
          {"checkpoints", std::move(checkpoints)},
          {"history", std::move(history)},
          {"other_files", listing.other_files},
          {"foreign", foreign_json(listing.foreign, "name")},
          {"notes", listing.notes}};
}

bool has_damage(const Listing& listing) {
  return std::ranges::count(listing.checkpoints, "damaged", &ListedCheckpoint::status) > 0;
}

class Ls final : public Command {
 public:
  Usage usage() override {
    return {"ls",
            "List the checkpoints of a run or of another program's folder, or rank many runs",
            "  waypost ls runs/demo\n"
            "  waypost ls runs/demo --json\n"
            "  waypost ls lightning_logs/version_0\n"
            "  waypost ls old/run --metric val_loss --mode min\n"
            "  waypost ls runs\n"
            "  waypost ls runs --metric val_loss\n",
            {{"FOLDER", &path_, "A run, or a folder of runs; by default the current folder"},
             {"--metric", &metric_, "Rank by this metric, and not by the Best rule"},
             {"--mode", &mode_, "Which is better: min or max. Many runs' Best rules may tell"}}};
  }

  Status run(bool json) override {
    const Folder folder = existing_folder(real_file_system(), path_);
    const RankingRequest request = ranking_request();
    ProgressBar progress("Reading", "folder");
    const Leaderboard board = rank_runs(folder, request);
    progress.clear();
    const Listing listing = list_beside_runs(folder, own_ranking(request, board), board);
    if (json) {
      Json all = listing_json(folder.path, listing);
      add_leaderboard_json(all, folder.path, board);
      print_json(all);
    } else {
      print(folder, listing, board);
    }
    const bool damage = has_damage(listing) || std::ranges::any_of(board.runs, &ListedRun::damaged);
    return damage ? Status::Found : Status::Fine;
  }

 private:
  [[noreturn]] static void refuse_ranking() {
    throw UsageError("to rank, give both --metric NAME and --mode min or max");
  }

  RankingRequest ranking_request() const {
    if (!mode_) {
      return {metric_, std::nullopt};
    }
    if (!metric_ || (mode_ != "min" && mode_ != "max")) {
      refuse_ranking();
    }
    return {metric_, mode_ == "min" ? Mode::Min : Mode::Max};
  }

  // For the checkpoints of the folder itself.
  static std::optional<Best> own_ranking(const RankingRequest& request, const Leaderboard& board) {
    if (!request.metric) {
      return std::nullopt;
    }
    if (!request.mode && !board.ranking) {
      refuse_ranking();
    }
    return request.mode ? Best(1, *request.metric, *request.mode) : board.ranking;
  }

  void print(const Folder& folder, Listing listing, const Leaderboard& board) const {
    if (board.runs.empty()) {
      listing.notes.insert(listing.notes.end(), board.notes.begin(), board.notes.end());
      print_listing(path_, listing);
      return;
    }
    if (!listing.checkpoints.empty()) {
      print_listing(path_, listing);
      print_line("");
    }
    print_leaderboard(path_, folder.path, board);
    if (listing.checkpoints.empty()) {
      for (const std::string& note : listing.notes) {
        print_line(paint("note: " + note, Colour::Yellow));
      }
      print_foreign(listing.foreign);
    }
  }

  std::string path_ = ".";
  std::optional<std::string> metric_;
  std::optional<std::string> mode_;
};

}  // namespace

std::unique_ptr<Command> make_ls() { return std::make_unique<Ls>(); }

}  // namespace waypost::cli
