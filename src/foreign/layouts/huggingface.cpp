// The Hugging Face Trainer: a folder "checkpoint-<step>" for each save, with weights, optimizer
// state and "trainer_state.json".
#include <algorithm>
#include <regex>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "foreign/layouts/trainer_state.hpp"

namespace waypost::layouts {
namespace {

// Each state repeats the whole log, so reading them all would take quadratic time. Past this many
// bytes, older checkpoints take their metrics from the newest log.
constexpr std::uint64_t kStateBudgetBytes = 32U << 20U;

// A shard is none without its index. DeepSpeed and FSDP keep theirs in subfolders.
bool is_weights(std::string_view file) {
  const std::string_view leaf = leaf_of(file);
  return (leaf.find("model") != leaf.npos && leaf.find("-of-") == leaf.npos) ||
         file.find("/pytorch_model_fsdp") != file.npos;
}

// Nothing if the budget is spent. Throws DamagedError if the save did not finish.
std::optional<TrainerState> read_state(const Folder& folder, const std::string& below,
                                       std::uint64_t& spent_bytes) {
  const Path path = folder.path / below / kTrainerStateName;
  const auto info = folder.fs.stat(path, Links::Resolve);
  if (!info || info->type != FileType::Regular) {
    throw DamagedError("'trainer_state.json' is missing; was the save cut off?");
  }
  const auto source = open_source(folder.fs, path);
  const std::uint64_t size = source->size();
  // Only the outermost brace starts a line, so this ending shows that the file is whole.
  if (spent_bytes > kStateBudgetBytes && size > 3 && source->read_string(size - 3, 3) == "\n}\n") {
    return std::nullopt;
  }
  spent_bytes += size;
  return parse_trainer_state(source->read_string(0, size));
}

bool is_huggingface(const Scan& scan) {
  return std::any_of(scan.folders.begin(), scan.folders.end(), [&](const std::string& name) {
    return trainer_step(name) &&
           std::any_of(kTrainerSigns.begin(), kTrainerSigns.end(), [&](const char* sign) {
             return scan.folder.fs.stat(scan.folder.path / name / sign, Links::Resolve).has_value();
           });
  });
}

void fill(Found& found, const Folder& folder, std::optional<TrainerState>& newest,
          std::uint64_t& spent_bytes) {
  const bool weights = add_members(found, scan_folder(folder, found.id));
  const std::optional<TrainerState> own = read_state(folder, found.id, spent_bytes);
  if (!newest) {
    newest = own;
  }
  found.step = own ? own->step : found.step;
  if (const auto& state = own ? own : newest; state && found.step) {
    if (const auto line = state->log.find(*found.step); line != state->log.end()) {
      found.metrics = line->second;
    }
  }
  if (!weights) {
    throw DamagedError("its weights, or the index of their shards, are missing");
  }
  const auto has = [&](const char* name) {
    const auto info = folder.fs.stat(folder.path / found.id / name, Links::Resolve);
    return info && info->type == FileType::Regular;
  };
  if (has("checkpoint-is-incomplete.txt")) {
    throw DamagedError("the Trainer has marked it as incomplete");
  }
  if (own && own->awaits_seal && !has(kManifestName)) {
    throw DamagedError("its seal is missing; was the save cut off, or copied without dot files?");
  }
}

void examine(Found& found, const Folder& folder, std::optional<TrainerState>& newest,
             std::uint64_t& spent_bytes) {
  try {
    fill(found, folder, newest, spent_bytes);
  } catch (const Error& error) {
    blame_on(found, error);
  }
}

Survey read_huggingface(const Scan& scan) {
  Survey survey;
  for (const std::string& name : scan.folders) {
    if (const auto step = trainer_step(name)) {
      Found& found = survey.checkpoints.emplace_back();
      found.id = name;
      found.step = step;
    }
  }
  std::sort(survey.checkpoints.begin(), survey.checkpoints.end(),
            [](const Found& a, const Found& b) { return a.step > b.step; });
  std::optional<TrainerState> newest;
  std::uint64_t spent_bytes = 0;
  for (Found& found : survey.checkpoints) {
    examine(found, scan.folder, newest, spent_bytes);
  }
  if (newest) {
    survey.best = newest->best;
    survey.metric = newest->metric;
    survey.mode = newest->mode;
    for (auto& [step, metrics] : newest->log) {
      survey.history.push_back({step, std::move(metrics)});
    }
  }
  return survey;
}

}  // namespace

std::string trainer_entry_of(const std::string& file) {
  static const std::regex weights(
      R"((.*/)?(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?)");
  static const std::regex others(R"((optimizer|scheduler|scaler|rng_state)(_\d+)?\.(pt|pth|bin))");
  std::smatch match;
  if (std::regex_match(file, match, others)) {
    return match[1];
  }
  return std::regex_match(file, weights) ? "model" : "";
}

bool add_members(Found& found, const Scan& inside, int depth_left) {
  bool weights = false;
  for (const std::string& file : inside.files) {
    add_file(found, inside.folder, file);
    weights = weights || (file.ends_with(".distcp") && is_weights(file));
  }
  for (const CheckpointFile& file : inside.checkpoints) {
    FileProbe(inside.folder, file).blame(found);
    weights = weights || is_weights(file.name);
  }
  for (const std::string& name : inside.folders) {
    if (depth_left > 0 && add_members(found, scan_folder(inside.folder, name), depth_left - 1)) {
      weights = true;
    }
  }
  return weights;
}

Found examine_trainer_checkpoint(const Folder& checkpoint) {
  Found found;
  found.id = ".";
  std::optional<TrainerState> state;
  std::uint64_t spent_bytes = 0;
  examine(found, checkpoint, state, spent_bytes);
  return found;
}

const Layout kHuggingFace = {"huggingface", is_huggingface, read_huggingface};

}  // namespace waypost::layouts
