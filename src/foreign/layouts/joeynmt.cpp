// JoeyNMT: "<steps>.ckpt". A file holds the best score so far, which is its own only if it was a
// new best. The other scores are in "validations.txt".
#include <algorithm>
#include <cmath>
#include <sstream>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "io/durable.hpp"

namespace waypost::layouts {
namespace {

constexpr const char* kLogName = "validations.txt";

struct Validation {
  Metrics columns;
  bool new_best = false;
};

using Log = std::map<std::int64_t, Validation>;
using Scores = std::map<std::int64_t, double>;

std::optional<std::int64_t> joeynmt_step(std::string_view name) {
  return parse_step(between(name, "", ".ckpt").value_or(""));
}

// JoeyNMT 2.3 keeps its counters under "stats_state", and earlier versions at the top level.
Value counter(const FileProbe& probe, const char* flat_key, const char* nested_key) {
  const Value flat = probe.entry(flat_key);
  return flat.is_none() ? entry_of(probe.entry("stats_state"), nested_key) : flat;
}

Value best_step_in(const FileProbe& probe) {
  return counter(probe, "best_ckpt_iteration", "best_ckpt_iter");
}

// Lines are like "Steps: 500  Loss: 2.5  bleu: 15.0  *". After a restart, the later one counts.
Log read_log(const Scan& scan) {
  const bool present = std::binary_search(scan.files.begin(), scan.files.end(), kLogName);
  std::istringstream lines(
      present ? read_file(scan.folder.fs, scan.folder.path / kLogName).value_or("") : "");
  Log log;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::optional<std::int64_t> step;
    Validation row;
    for (std::string label, word; words >> word; label = word) {
      row.new_best = word == "*";
      if (label == "Steps:") {
        step = parse_step(word);
      } else if (const auto number = parse_number(word); number && label.ends_with(':')) {
        row.columns[label.substr(0, label.size() - 1)] = *number;
      }
    }
    if (step) {
      log[*step] = std::move(row);
    }
  }
  return log;
}

// The one column that agrees, to the five decimals printed, with the stored scores.
std::optional<std::string> score_column(const Log& log, const Scores& bests) {
  std::map<std::string, std::size_t> agreements;
  std::size_t compared = 0;
  for (const auto& [step, score] : bests) {
    if (const auto row = log.find(step); row != log.end()) {
      ++compared;
      for (const auto& [name, value] : row->second.columns) {
        agreements[name] += std::abs(value - score) <= 1e-5 + 1e-6 * std::abs(score) ? 1U : 0U;
      }
    }
  }
  std::erase_if(agreements, [&](const auto& column) { return column.second < compared; });
  return agreements.size() == 1 ? std::optional(agreements.begin()->first) : std::nullopt;
}

// Each score that beat the best before it, or failed to, shows which way is better. They vote,
// because a restart may reset the best.
std::optional<Mode> direction(const Scores& bests, const Log& log, const std::string& column) {
  std::int64_t votes_for_max = 0;
  std::optional<double> best;
  const auto see = [&](double score, bool new_best) {
    if (best && score != *best && !std::isnan(score)) {
      votes_for_max += (score > *best) == new_best ? 1 : -1;
    }
    best = new_best ? score : best;
  };
  for (const auto& stored : bests) {
    see(stored.second, true);
  }
  best.reset();
  for (const auto& [step, row] : log) {
    if (const auto score = row.columns.find(column); score != row.columns.end()) {
      see(score->second, row.new_best);
    }
  }
  return votes_for_max == 0 ? std::nullopt
                            : std::optional(votes_for_max > 0 ? Mode::Max : Mode::Min);
}

bool is_joeynmt(const Scan& scan) {
  return std::any_of(scan.checkpoints.begin(), scan.checkpoints.end(), [&](const auto& file) {
    return joeynmt_step(file.name) && !best_step_in(FileProbe(scan.folder, file)).is_none();
  });
}

Survey read_joeynmt(const Scan& scan) {
  Survey survey;
  Scores bests;
  for (const CheckpointFile& file : scan.checkpoints) {
    if (const auto step = joeynmt_step(file.name)) {
      FileProbe probe(scan.folder, file);
      const auto best_step = probe.whole_number(best_step_in(probe));
      const auto best_score = probe.number(counter(probe, "best_ckpt_score", "best_ckpt_score"));
      if (best_step && best_score && std::isfinite(*best_score)) {
        bests[*best_step] = *best_score;
      }
      const auto stored_step = probe.whole_number(counter(probe, "steps", "steps"));
      survey.checkpoints.emplace_back(probe.found()).step = stored_step.value_or(*step);
    }
  }
  const Log log = read_log(scan);
  const std::string metric = score_column(log, bests).value_or("score");
  survey.metric = metric;
  survey.mode = direction(bests, log, metric);
  for (Found& found : survey.checkpoints) {
    const std::int64_t step = found.step.value_or(0);
    if (const auto row = log.find(step); row != log.end()) {
      found.metrics = row->second.columns;
      found.was_best = row->second.new_best;
    }
    if (const auto stored = bests.find(step); stored != bests.end()) {
      found.metrics[metric] = stored->second;
      found.was_best = true;
    }
  }
  if (!survey.mode && !bests.empty()) {
    survey.best = std::to_string(bests.rbegin()->first) + ".ckpt";
  }
  for (const auto& [step, row] : log) {
    survey.history.push_back({step, row.columns});
  }
  return survey;
}

}  // namespace

const Layout kJoeyNmt = {"joeynmt", is_joeynmt, read_joeynmt};

}  // namespace waypost::layouts
