#include "foreign/lightning_folder.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "catalog/selection.hpp"
#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

struct LightningCandidate {
  layouts::Found found;
  std::string unfit{};  // Why it cannot resume a run, even if it is sound.
};

layouts::Survey survey_lightning(const Folder& folder) {
  return layouts::survey_as(layouts::kLightning.name, folder);
}

// The layout lists neither links that lead nowhere nor checkpoints that are folders.
std::vector<LightningCandidate> unlisted_candidates(const Folder& folder) {
  std::vector<LightningCandidate> links;
  for (const char* below : {"", "checkpoints"}) {
    const layouts::Scan scan = layouts::scan_folder(folder, below);
    for (const std::string& name : scan.folders) {
      if (name.ends_with(".ckpt")) {
        fail<UsageError>(
            "{} is a folder, as sharded strategies write, and only files can be checked; pass "
            "ckpt_path=\"last\", or the path of a checkpoint",
            quote_path(folder.path / name));
      }
    }
    for (const std::string& name : scan.dangling) {
      if (name.ends_with(".ckpt")) {
        layouts::Found& link = links.emplace_back().found;
        link.id = name;
        link.problem = "the link leads nowhere";
      }
    }
  }
  return links;
}

// In order of preference. Damage that hides a step comes first, since that file may be the newest.
std::vector<LightningCandidate> lightning_candidates(const Folder& folder) {
  const layouts::Survey survey = survey_lightning(folder);
  const auto holds = [&](const layouts::Found& found, const char* key) {
    return !layouts::FileProbe(folder, {found.id}).entry(key).is_none();
  };
  // Under Fabric the user chooses the entries, so nothing tells which ones a resume needs.
  const bool is_trainers = std::ranges::any_of(survey.checkpoints, [&](const auto& found) {
    return holds(found, "pytorch-lightning_version");
  });
  std::vector<LightningCandidate> all = unlisted_candidates(folder);
  for (auto found = survey.checkpoints.rbegin(); found != survey.checkpoints.rend(); ++found) {
    LightningCandidate& candidate = all.emplace_back(LightningCandidate{*found});
    if (found->is_sound() && is_trainers && !holds(*found, "optimizer_states")) {
      candidate.unfit = "it holds only weights";
    } else if (found->is_sound() && !found->step && survey.latest != found->id) {
      candidate.unfit = "it has no 'global_step' entry, and no \"step=N\" in its name";
    }
  }
  std::ranges::stable_sort(all, std::greater(), [](const LightningCandidate& candidate) {
    return std::pair(candidate.found.step.value_or(std::numeric_limits<std::int64_t>::max()),
                     candidate.unfit.empty());
  });
  return all;
}

std::string obstacle_to_resuming(const Folder& folder, const LightningCandidate& candidate) {
  const layouts::Found& found = candidate.found;
  if (found.unreadable) {
    fail<Error>("cannot check {}: {}", quote_path(folder.path / found.id), found.problem);
  }
  if (!found.is_sound() || !candidate.unfit.empty()) {
    return found.is_sound() ? candidate.unfit : found.problem;
  }
  const Report report = verify_file(folder.fs, folder.path / found.id);
  return report.ok() ? "" : report.problems.front();
}

// Each start gets a new "version_N" from its logger, so those may be different runs.
void refuse_logger_folder(const Folder& folder) {
  for (const char* below : {"", "lightning_logs"}) {
    for (const std::string& name : layouts::scan_folder(folder, below).folders) {
      const Folder version{folder.fs, folder.path / name};
      if (version.path.filename().native().starts_with("version_") &&
          !survey_lightning(version).checkpoints.empty()) {
        fail<UsageError>(
            "{} holds a logger's versions, which may be different runs; pass the one to resume, "
            "such as {}",
            quote_path(folder.path), quote_path(version.path));
      }
    }
  }
}

// A filename with a slash, or another extension, puts checkpoints where the layout does not look.
void refuse_stray_files(const Folder& folder, const std::string& below, int levels_left) {
  const layouts::Scan scan = layouts::scan_folder(folder, below);
  for (const layouts::CheckpointFile& file : scan.checkpoints) {
    if (!layouts::FileProbe(folder, file).entry("pytorch-lightning_version").is_none()) {
      fail<UsageError>(
          "{} is a checkpoint, but only '*.ckpt' files directly in the folder are compared; pass "
          "the one to resume as ckpt_path, or move them away to start over",
          quote_path(folder.path / file.name));
    }
  }
  for (const std::string& name : scan.folders) {
    if (levels_left > 0) {
      refuse_stray_files(folder, name, levels_left - 1);
    }
  }
}

}  // namespace

std::optional<Path> newest_sound_lightning_checkpoint(FileSystem& fs, const Path& path) {
  fs.revalidate(absolute_path(path));
  if (!fs.stat(path, Links::Resolve)) {
    return std::nullopt;
  }
  const Folder folder = existing_folder(fs, path);
  const std::vector<LightningCandidate> all = lightning_candidates(folder);
  if (all.empty()) {
    refuse_logger_folder(folder);
    refuse_stray_files(folder, "", 2);
    return std::nullopt;
  }
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), [](const auto& each) { return each.found.id; });
  const Fallback fallback(names,
                          [&](std::size_t at) { return obstacle_to_resuming(folder, all[at]); });
  if (std::ranges::none_of(all, [](const auto& each) { return each.unfit.empty(); })) {
    fail<UsageError>(
        "no checkpoint in {} can resume the run:{}\nLoad the one you want by its path, or move "
        "them away to start over",
        quote_path(folder.path), fallback.passed_over());
  }
  fallback.require_sound("resume " + quote_path(folder.path),
                         "Restore a copy of one, or move them away to start over");
  const Path chosen = folder.path / names[fallback.chosen().value()];
  if (!fallback.passed_over().empty()) {
    warn(compose("resuming from {}, passing over:{}", quote_path(chosen), fallback.passed_over()));
  }
  return chosen;
}

}  // namespace waypost
