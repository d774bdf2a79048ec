#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "command.hpp"
#include "json_output.hpp"
#include "ops/listing.hpp"
#include "run/viewer.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

constexpr std::size_t kMostMetricColumns = 4;

// The one that ranks comes first.
std::vector<std::string> metric_names(const Listing& listing) {
  std::set<std::string> all;
  for (const ListedCheckpoint& row : listing.checkpoints) {
    for (const auto& metric : row.metrics) {
      all.insert(metric.first);
    }
  }
  std::vector<std::string> names(all.begin(), all.end());
  std::stable_partition(names.begin(), names.end(), [&](const std::string& name) {
    return listing.ranking && listing.ranking->metric == name;
  });
  return names;
}

Table::Cell kept_cell(const ListedCheckpoint& row) {
  if (row.status == "damaged") {
    return {"damaged: " + row.problem, Colour::Red};
  }
  if (row.kept_for.empty()) {
    return {"(goes at the next save)", Colour::Dim};
  }
  return {fmt::format("{}", fmt::join(row.kept_for, ", ")),
          row.status == "ok" ? Colour::None : Colour::Yellow};
}

void print_table(const Listing& listing, std::span<const std::string> metrics) {
  const double now = Seconds(std::chrono::system_clock::now().time_since_epoch()).count();
  Table table("lr" + std::string(metrics.size(), 'r') + "rrll");
  std::vector<Table::Cell> heading = {{"NAME", Colour::Bold}, {"STEP", Colour::Bold}};
  for (const std::string& metric : metrics) {
    heading.push_back({metric, Colour::Bold});
  }
  for (const char* title : {"SIZE", "AGE", "KEPT FOR"}) {
    heading.push_back({title, Colour::Bold});
  }
  table.add(std::move(heading));
  for (const ListedCheckpoint& row : listing.checkpoints) {
    std::vector<Table::Cell> cells = {{row.name}, {row.step ? std::to_string(*row.step) : "?"}};
    for (const std::string& metric : metrics) {
      const auto value = row.metrics.find(metric);
      cells.push_back({value == row.metrics.end() ? "-" : fmt::format("{:.5g}", value->second)});
    }
    const bool best = row.name == listing.best;
    const bool latest = row.name == listing.latest;
    cells.push_back({size_text(row.size)});
    cells.push_back({row.time_s ? age_text(now - *row.time_s) : "?"});
    cells.push_back(kept_cell(row));
    cells.push_back({best && latest ? "<- best, latest"
                     : best         ? "<- best"
                     : latest       ? "<- latest"
                                    : "",
                     Colour::Green});
    table.add(std::move(cells));
  }
  table.print();
}

void print_history(const Listing& listing, std::span<const std::string> metrics) {
  Table table("lll");
  for (const std::string& metric : metrics) {
    std::vector<double> values;
    for (const Checkpoint& save : listing.history) {
      if (const auto value = save.metrics.find(metric); value != save.metrics.end()) {
        values.push_back(value->second);
      }
    }
    if (values.size() > 1) {
      table.add({{metric},
                 {sparkline(values, 40)},
                 {fmt::format("{:.5g} to {:.5g} over {} saves", values.front(), values.back(),
                              values.size()),
                  Colour::Dim}});
    }
  }
  table.print();
}

void print_listing(const std::string& path, const Listing& listing) {
  std::vector<std::string> metrics = metric_names(listing);
  const std::size_t hidden = metrics.size() - std::min(metrics.size(), kMostMetricColumns);
  metrics.resize(metrics.size() - hidden);
  std::uint64_t total = 0;
  for (const ListedCheckpoint& row : listing.checkpoints) {
    total += row.size;
  }
  std::string summary = fmt::format(
      "{}: {}, {}", path, count_text(listing.checkpoints.size(), "checkpoint"), size_text(total));
  if (!listing.rules.empty()) {
    summary += fmt::format("; keeps {}", fmt::join(listing.rules, ", "));
  }
  print_line(printable(summary));
  if (!listing.checkpoints.empty()) {
    print_table(listing, metrics);
    print_history(listing, metrics);
  }
  if (hidden > 0) {
    print_line(paint(count_text(hidden, "more metric") + "; see --json", Colour::Dim));
  }
  if (!listing.other_files.empty()) {
    print_line(paint("other files: " + quote_some(listing.other_files), Colour::Dim));
  }
}

Json listing_json(const Path& path, const Listing& listing) {
  Json checkpoints = Json::array();
  for (const ListedCheckpoint& row : listing.checkpoints) {
    checkpoints.push_back({{"name", row.name},
                           {"path", (path / row.name).native()},
                           {"step", or_null(row.step)},
                           {"metrics", metrics_json(row.metrics)},
                           {"size", row.size},
                           {"time", or_null(row.time_s)},
                           {"status", row.status},
                           {"problem", row.problem.empty() ? Json() : Json(row.problem)},
                           {"pinned", row.pinned},
                           {"kept_for", row.kept_for}});
  }
  Json history = Json::array();
  for (const Checkpoint& save : listing.history) {
    history.push_back({{"step", save.step}, {"metrics", metrics_json(save.metrics)}});
  }
  return {{"path", path.native()},
          {"rules", listing.rules},
          {"best", or_null(listing.best)},
          {"latest", or_null(listing.latest)},
          {"checkpoints", std::move(checkpoints)},
          {"history", std::move(history)},
          {"other_files", listing.other_files}};
}

class Ls final : public Command {
 public:
  Usage usage() override {
    return {"ls",
            "List a run's checkpoints, and why each is kept",
            "  waypost ls runs/demo\n"
            "  waypost ls runs/demo --json\n",
            {{"FOLDER", &path_, "The run; by default the current folder"}}};
  }

  Status run(bool json) override {
    Inventory inventory(existing_folder(real_file_system(), path_));
    inventory.rescan();
    const Listing listing = list_run(inventory);
    if (json) {
      print_json(listing_json(inventory.folder().path, listing));
    } else {
      print_listing(path_, listing);
    }
    const bool damage = std::any_of(listing.checkpoints.begin(), listing.checkpoints.end(),
                                    [](const auto& row) { return row.status == "damaged"; });
    return damage ? Status::Found : Status::Fine;
  }

 private:
  std::string path_ = ".";
};

}  // namespace

std::unique_ptr<Command> make_ls() { return std::make_unique<Ls>(); }

}  // namespace waypost::cli
