// Lightning: "*.ckpt" files, each with the state of the ModelCheckpoint callbacks, directly in the
// folder or under the "checkpoints" of a logger's "version_N".
#include <algorithm>
#include <set>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "value/messages.hpp"

namespace waypost::layouts {
namespace {

struct Monitor {
  std::string metric;
  std::optional<Mode> mode;
};

// A metric such as "val/loss" in the file name template makes a folder of "epoch=1-val".
void collect(const Scan& scan, std::vector<CheckpointFile>& files, int depth_left = 4) {
  std::copy_if(scan.checkpoints.begin(), scan.checkpoints.end(), std::back_inserter(files),
               [](const CheckpointFile& file) { return file.name.ends_with(".ckpt"); });
  for (const std::string& name : scan.folders) {
    const bool split_name =
        leaf_of(name).find('=') != std::string::npos && !name.ends_with(".ckpt");
    if (depth_left > 0 && (name == kCheckpointsFolder || split_name)) {
      collect(scan_folder(scan.folder, name), files, depth_left - 1);
    }
  }
}

std::vector<CheckpointFile> files_of(const Scan& scan) {
  std::vector<CheckpointFile> files;
  collect(scan, files);
  // "last.ckpt" may be a link into one of those folders.
  const auto identity = [&](const CheckpointFile& file, Links links) {
    const auto info = scan.folder.fs.stat(scan.folder.path / file.name, links).value_or(FileInfo());
    return std::pair(info.device, info.inode);
  };
  std::set<std::pair<std::uint64_t, std::uint64_t>> listed;
  for (const CheckpointFile& file : files) {
    listed.insert(identity(file, Links::Keep));
  }
  std::erase_if(files, [&](const CheckpointFile& file) {
    const auto target = identity(file, Links::Resolve);
    return target != identity(file, Links::Keep) && listed.contains(target);
  });
  return files;
}

// The key of a callback's state spells out its arguments, from Lightning 1.5 on.
std::optional<Mode> mode_in(const Value& key) {
  const std::string text = key.kind() == Kind::String ? key.as_string() : "";
  return text.find("'mode': 'min'") != text.npos   ? std::optional(Mode::Min)
         : text.find("'mode': 'max'") != text.npos ? std::optional(Mode::Max)
                                                   : std::nullopt;
}

// Stored paths are those of the machine that trained, so only their ends count.
bool is_path_of(const Value& stored, std::string_view name) {
  if (stored.kind() != Kind::String) {
    return false;
  }
  std::string path = "/" + stored.as_string();
  std::replace(path.begin(), path.end(), '\\', '/');
  return path.ends_with(compose("/{}", between(name, "checkpoints/", "").value_or(name)));
}

// "current_score" is stale in a file that missed the top k, so it counts only for a new best.
std::optional<double> own_score(FileProbe& probe, const Value& state) {
  const Value top = entry_of(state, "best_k_models");
  if (const auto* scores = top.get_if<Dict>()) {
    for (const auto& [path, score] : scores->entries) {
      if (is_path_of(path, probe.found().id)) {
        return probe.number(score);
      }
    }
  }
  return is_path_of(entry_of(state, "best_model_path"), probe.found().id)
             ? probe.number(entry_of(state, "best_model_score"))
             : std::nullopt;
}

// What the newest file says of the run.
struct Newest {
  std::int64_t step = -1;
  std::vector<Monitor> monitors;
  Value best_path;  // By the first monitor.
};

Found read_file(const Scan& scan, const CheckpointFile& file, Newest& newest) {
  FileProbe probe(scan.folder, file);
  Metrics metrics = named_numbers(between(file.name, "checkpoints/", "").value_or(file.name));
  metrics.erase("step");
  Newest own;
  const Value callbacks = probe.entry("callbacks");
  if (const auto* states = callbacks.get_if<Dict>()) {
    for (const auto& [key, state] : states->entries) {
      const Value monitor = entry_of(state, "monitor");
      const Value best_path = entry_of(state, "best_model_path");
      if (monitor.kind() != Kind::String || best_path.is_none()) {
        continue;
      }
      own.best_path = own.monitors.empty() ? best_path : own.best_path;
      own.monitors.push_back({monitor.as_string(), mode_in(key)});
      if (const auto score = own_score(probe, state)) {
        metrics[monitor.as_string()] = *score;
      }
    }
  }
  Found found = probe.found();
  found.metrics = std::move(metrics);
  found.step = probe.step("global_step");
  if (!found.step && named_numbers(file.name).contains("step")) {
    found.step = step_in_name(file.name);
  }
  own.step = found.step.value_or(0);
  if (!own.monitors.empty() && own.step >= newest.step) {
    newest = std::move(own);
  }
  return found;
}

// "last.ckpt" has no score, but holds the same weights as any other file of its step.
void share_with_last(std::vector<Found>& checkpoints) {
  std::map<std::optional<std::int64_t>, std::vector<const Found*>> by_step;
  for (const Found& found : checkpoints) {
    if (found.step && !names_the_latest(found.id)) {
      by_step[found.step].push_back(&found);
    }
  }
  for (Found& found : checkpoints) {
    // With several, the folder may hold several runs.
    if (names_the_latest(found.id) && by_step[found.step].size() == 1) {
      const Metrics& metrics = by_step[found.step].front()->metrics;
      found.metrics.insert(metrics.begin(), metrics.end());
    }
  }
}

bool is_lightning(const Scan& scan) {
  const std::vector<CheckpointFile> files = files_of(scan);
  return std::any_of(files.begin(), files.end(), [&](const CheckpointFile& file) {
    return file.name.find("epoch=") != std::string::npos ||
           !FileProbe(scan.folder, file).entry("pytorch-lightning_version").is_none();
  });
}

Survey read_lightning(const Scan& scan) {
  Survey survey;
  Newest newest;
  for (const CheckpointFile& file : files_of(scan)) {
    survey.checkpoints.push_back(read_file(scan, file, newest));
  }
  share_with_last(survey.checkpoints);
  if (newest.monitors.empty()) {
    return survey;
  }
  const Monitor& first = newest.monitors.front();
  survey.metric = first.metric;
  survey.mode = first.mode;
  for (const Found& found : survey.checkpoints) {
    if (is_path_of(newest.best_path, found.id)) {
      survey.best = found.id;
    }
  }
  if (newest.monitors.size() > 1) {
    survey.ranking_note = compose("best is by {}, the first of {} monitored metrics",
                                  quote(first.metric), newest.monitors.size());
  }
  return survey;
}

}  // namespace

const Layout kLightning = {"lightning", is_lightning, read_lightning};

}  // namespace waypost::layouts
