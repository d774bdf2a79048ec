#include "foreign/trainer_folder.hpp"

#include <algorithm>

#include "catalog/catalog.hpp"
#include "foreign/layouts/scan.hpp"
#include "foreign/unsealed.hpp"
#include "format/reader.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

CatalogOptions trainer_options(std::vector<KeepRule> rules, std::optional<Best> ranking) {
  CatalogOptions options{"checkpoint-{step}"};
  options.rules = std::move(rules);
  options.convention = {kTrainerLayout, std::move(ranking)};
  return options;
}

// The Trainer's limit includes the best, so one fewer of the newest stays once that is older.
std::vector<KeepRule> trainer_rules(const Inventory& inventory, const TrainerSave& save,
                                    const std::string& name) {
  if (save.total_limit < 1) {
    return {};
  }
  auto earlier = inventory.current();
  std::erase_if(earlier, [&](const Entry* entry) { return entry->record.step >= save.step; });
  const auto best = std::find_if(earlier.begin(), earlier.end(),
                                 [&](const Entry* entry) { return entry->name == save.best; });
  const bool best_is_older = best != earlier.end() && earlier.end() - best >= save.total_limit;
  std::vector<KeepRule> rules = {
      Last(std::max<std::int64_t>(save.total_limit - (best_is_older ? 1 : 0), 1))};
  // Not before there is a score: a Best rule that finds none stops all retiring.
  const Metrics* scores = best != earlier.end() ? &(*best)->record.metrics
                          : save.best == name   ? &save.metrics
                                                : nullptr;
  if (save.ranking && scores != nullptr && scores->contains(save.ranking->metric)) {
    rules.emplace_back(*save.ranking);
  }
  return rules;
}

// A save below other steps is a rewind, or a new run in an old folder. Those are left behind.
Lineage trainer_lineage(const Inventory& inventory, std::int64_t step) {
  Lineage lineage;
  if (const Entry* head = inventory.head()) {
    lineage.abandoned = head->record.lineage.abandoned;
  }
  for (const Entry& entry : inventory.entries()) {
    const std::uint64_t commit = entry.record.commit;
    if (commit == 0 || entry.status == EntryStatus::Copy || lineage.abandons(commit)) {
      continue;
    }
    if (entry.record.step > step) {
      lineage.abandoned.push_back({commit, commit});
    } else if (entry.record.step < step) {
      lineage.parent = commit;
    }
  }
  return lineage;
}

// Empty if it is sound. Only damage is a reason to fall back, so other trouble is thrown.
std::string problem_of(const Folder& folder, const TrainerCandidate& candidate) {
  if (candidate.entry != nullptr) {
    const Report report = verify_entry(folder, *candidate.entry);
    return report.ok() ? "" : report.problems.front();
  }
  const layouts::Found& found = *candidate.unsealed;
  if (found.unreadable) {
    fail<Error>("cannot check {}: {}", quote_path(folder.path / found.id), found.problem);
  }
  if (!found.is_sound()) {
    return found.problem;
  }
  for (const auto& file : layouts::checkpoint_files(folder, found.files)) {
    if (const Report report = verify_file(folder.fs, folder.path / file.name); !report.ok()) {
      return compose("{}: {}", quote(file.name), report.problems.front());
    }
  }
  return "";
}

void warn_of_choice(const Path& chosen, const TrainerCandidate& choice,
                    const std::vector<TrainerCandidate>& candidates, std::string passed_over) {
  for (const TrainerCandidate& other : candidates) {
    if (other.unsealed != nullptr && other.left_behind && !choice.left_behind) {
      passed_over += compose("\n  {}: it has no seal, and is from before the last sealed save",
                             printable(other.name));
    }
  }
  if (!passed_over.empty()) {
    warn(compose("resuming from {}, passing over:{}", quote_path(chosen), passed_over));
  }
  if (choice.unsealed != nullptr) {
    warn(compose("{} has no seal. It is complete, but changed weights would go unnoticed",
                 quote_path(chosen)));
  }
}

// Whether sealing was set up here, and no save ever got that far.
bool awaits_first_seal(const Inventory& inventory) {
  return inventory.settings().convention.layout == kTrainerLayout && inventory.entries().empty() &&
         inventory.journal().saves().empty();
}

}  // namespace

TrainerFolder::TrainerFolder(FileSystem& fs, const Path& path)
    : fs_(fs), path_(absolute_path(path)) {
  // The folder's rules stay as they are until the next seal.
  Inventory inventory(Folder{fs_, path_});
  if (fs_.stat(path_, Follow::Yes)) {
    inventory.rescan();
  }
  const Settings& settings = inventory.settings();
  const Catalog catalog(fs_, path_, trainer_options(settings.rules, settings.convention.ranking));
}

void TrainerFolder::seal(const TrainerSave& save) {
  const std::string name = compose("checkpoint-{}", save.step);
  Inventory before(existing_folder(fs_, path_));
  before.rescan();
  Catalog catalog(fs_, path_, trainer_options(trainer_rules(before, save, name), save.ranking));
  Inventory& inventory = catalog.inventory();
  for (const Entry& known : verified_) {
    const Entry* entry = inventory.find(known.name);
    if (entry != nullptr && !entry->integrity.is_damaged() && inventory.is_unchanged(known)) {
      inventory.set_integrity(known.name, known.integrity);
    }
  }
  const Entry* replaced = inventory.find(name);
  catalog.seal({save.step, save.metrics, replaced != nullptr && replaced->pinned,
                trainer_lineage(inventory, save.step), Shape::Directory, name});

  // The Trainer will load its best by name, even where the recorded scores point to another.
  const Entry* best = inventory.find(save.best);
  std::set<std::string> judged;
  for (const Entry* entry : inventory.current()) {
    judged.insert(entry->name);
  }
  catalog.retirer().confine(std::move(judged));
  if (best != nullptr) {
    catalog.retirer().spare(best->name);
  }
  catalog.retirer().tidy();

  verified_.clear();
  for (const Entry& entry : inventory.entries()) {
    if (entry.integrity.is_sound()) {
      verified_.push_back(entry);
    }
  }
}

std::optional<Path> newest_sound_trainer_checkpoint(FileSystem& fs, const Path& path) {
  if (!fs.stat(path, Follow::Yes)) {
    return std::nullopt;
  }
  Inventory inventory(existing_folder(fs, path));
  inventory.rescan();
  const Folder& folder = inventory.folder();
  const Settings& settings = inventory.settings();
  if (!settings.filename.empty() && settings.convention.layout != kTrainerLayout) {
    fail<UsageError>("{} is not the output_dir of a Trainer: Waypost keeps other checkpoints there",
                     quote_path(folder.path));
  }
  const auto unsealed = find_unsealed(inventory);
  const auto candidates = trainer_candidates(inventory, unsealed);
  if (candidates.empty()) {
    if (fs.stat(folder.path / "trainer_state.json", Follow::Yes) &&
        folder.path.filename().native().starts_with("checkpoint-")) {
      fail<UsageError>("{} is one checkpoint; pass the output_dir that holds it",
                       quote_path(folder.path));
    }
    return std::nullopt;
  }
  std::string passed_over;
  for (const TrainerCandidate& candidate : candidates) {
    if (const std::string problem = problem_of(folder, candidate); !problem.empty()) {
      passed_over += compose("\n  {}: {}", printable(candidate.name), problem);
      continue;
    }
    warn_of_choice(folder.path / candidate.name, candidate, candidates, passed_over);
    return folder.path / candidate.name;
  }
  if (candidates.size() == 1 && awaits_first_seal(inventory)) {
    warn(compose("starting from the beginning, because the first save in {} did not finish:{}",
                 quote_path(folder.path), passed_over));
    return std::nullopt;
  }
  fail<DamagedError>(
      "cannot resume {}, because no checkpoint there is sound:{}\n"
      "Restore a copy of one, pass its path to the Trainer if you trust it, or move them away to "
      "start over",
      quote_path(folder.path), passed_over);
}

void check_loaded_best(FileSystem& fs, const Path& path) {
  const auto seal = fs.stat(path / kManifestName, Follow::Yes);
  if (!seal) {
    return;
  }
  const Folder folder{fs, path};
  Entry entry = read_entry(folder, ".", Shape::Directory, *seal).value();
  // Only the weights were loaded, and people delete the optimizer's state to make room.
  const auto is_other = [](const Member& member) {
    return member.name.find("model") == std::string::npos;
  };
  if (!std::ranges::all_of(entry.record.members, is_other)) {
    std::erase_if(entry.record.members, is_other);
  }
  if (const Report report = verify_entry(folder, entry); !report.ok()) {
    fail<DamagedError>(
        "the Trainer has loaded its best weights from {}, which is damaged: {}. Do not use the "
        "model as it is; training has finished, so load a checkpoint that `waypost verify` passes",
        quote_path(path), report.problems.front());
  }
}

}  // namespace waypost
