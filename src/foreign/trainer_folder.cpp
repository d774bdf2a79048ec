#include "foreign/trainer_folder.hpp"

#include <algorithm>
#include <cerrno>

#include "catalog/lineage.hpp"
#include "catalog/probe.hpp"
#include "catalog/selection.hpp"
#include "foreign/conventions.hpp"
#include "foreign/layouts/scan.hpp"
#include "foreign/layouts/trainer_state.hpp"
#include "foreign/opening.hpp"
#include "foreign/replacing.hpp"
#include "foreign/unsealed.hpp"
#include "format/reader.hpp"
#include "io/crc32.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr const char* kRemedyWithSlim =
    "Restore a copy of one, or load the weights of a slim one with from_pretrained and train in a "
    "new output_dir";

// The folder's rules stay as they are until the next seal.
CatalogOptions trainer_options(FileSystem& fs, const Path& path) {
  Inventory inventory(Folder{fs, path});
  if (fs.stat(path, Links::Resolve)) {
    inventory.rescan();
  }
  const Settings& stored = inventory.settings();
  return {"checkpoint-{step}", "",           "",
          Collision::Suffix,   stored.rules, {kTrainerLayout, stored.convention.ranking},
          is_governed_by};
}

std::string name_of(const TrainerSave& save) { return compose("checkpoint-{}", save.step); }

// Whether a new save holds nothing that the old lacks, but for what an evaluation can change.
bool repeats(const std::vector<Member>& members, const Record& old) {
  return std::ranges::all_of(members, [&](const Member& member) {
    return member.name == layouts::kTrainerStateName || member.name == "training_args.bin" ||
           layouts::trainer_entry_of(member.name) == "rng_state" ||
           std::ranges::count(old.members, member) > 0;
  });
}

// The Trainer's limit includes the best, so one fewer of the newest stays once that is older.
std::vector<KeepRule> trainer_rules(const Inventory& inventory, const TrainerSave& save) {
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
  const Metrics* scores = best != earlier.end()        ? &(*best)->record.metrics
                          : save.best == name_of(save) ? &save.metrics
                                                       : nullptr;
  // The Trainer's best may have been pruned, in favour of one that a late report made better.
  Metrics late;
  if (scores == nullptr && !save.best.empty() && inventory.find(save.best) == nullptr) {
    for (const Entry* entry : earlier) {
      inventory.journal().add_late_metrics(entry->record, late);
    }
    scores = &late;
  }
  if (save.ranking && scores != nullptr && scores->contains(save.ranking->metric)) {
    rules.emplace_back(*save.ranking);
  }
  return rules;
}

// Empty if it is sound.
std::string problem_of(const Folder& folder, const TrainerCandidate& candidate) {
  if (candidate.entry != nullptr) {
    return Integrity::from(verify_entry(folder, *candidate.entry)).reason();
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
    if (other.diverged && !other.left_behind && !choice.diverged &&
        (other.step > choice.step || choice.left_behind)) {
      passed_over += compose("\n  {}: it has diverged: {}", printable(other.name),
                             divergence_text(other.entry->record));
    }
  }
  if (!passed_over.empty()) {
    warn(compose("resuming from {}, passing over:{}", quote_path(chosen), passed_over));
  }
  if (choice.diverged) {
    warn(no_good_checkpoint_text(chosen, choice.entry->record));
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

TrainerFolder::TrainerFolder(FileSystem& fs, const Path& path, bool renames, Tenure tenure)
    : catalog_(fs, absolute_path(path), trainer_options(fs, absolute_path(path))), tenure_(tenure) {
  if (renames) {
    probe_renaming_folders(folder(), FolderRename::ToRetire, Mirroring::Impossible);
  }
  for (const Path& checkpoint : being_replaced(fs, folder().path)) {
    finish_replacing(fs, checkpoint);
  }
  if (tenure_ == Tenure::EachCall) {
    catalog_.release();
  }
}

void TrainerFolder::seal(const TrainerSave& save) {
  if (tenure_ == Tenure::Lifetime) {
    catalog_.rescan();
    return seal_as_writer(save);
  }
  catalog_.reacquire();
  try {
    seal_as_writer(save);
  } catch (...) {
    catalog_.release();
    throw;
  }
  catalog_.release();
}

void TrainerFolder::vouch_for(const Path& file, std::uint32_t crc) {
  if (const auto info = folder().fs.stat(file, Links::Resolve)) {
    vouched_.emplace_back(*info, crc);
  }
}

void TrainerFolder::note_nan(std::vector<std::string> paths, bool is_widespread) {
  with_nan_ = std::move(paths);
  // A run that began without Waypost had its first save among the checkpoints without a seal.
  may_excuse_nan_ = !is_widespread || find_unsealed(catalog_.inventory()).empty();
}

// Syncs and describes every file under `root / below`. Hidden ones count, since DCP's index is one.
void TrainerFolder::add_members(const Path& root, const Path& below, std::vector<Member>& members) {
  FileSystem& fs = folder().fs;
  const Path directory = below.empty() ? root : root / below;
  std::vector<std::string> names = fs.list(directory);
  std::sort(names.begin(), names.end());
  for (const std::string& name : names) {
    const Path path = directory / name;
    if (is_scratch_name(name, Scratch::Catalog)) {
      remove_tree(fs, path);  // The manifest of a seal that was cut off.
    } else if (fs.stat(path, Links::Keep).value_or(FileInfo()).type == FileType::Directory) {
      add_members(root, below / name, members);
    } else if (const auto info = fs.stat(path, Links::Resolve);
               info && info->type == FileType::Regular && below / name != kManifestName) {
      const auto known = std::ranges::find(vouched_, *info, &decltype(vouched_)::value_type::first);
      if (known != vouched_.end()) {
        members.push_back({below / name, info->size, crc_text(known->second)});
        continue;
      }
      fs.open(path, OpenMode::Read)->sync();
      members.push_back(describe_member(fs, path, below / name));
    }
  }
  fs.sync_directory(directory);
}

std::vector<Member> TrainerFolder::members_of(const Path& checkpoint) {
  std::vector<Member> members;
  add_members(checkpoint, {}, members);
  if (members.empty()) {
    throw IoError(ENOENT, checkpoint, "expected a checkpoint's files in this folder");
  }
  return members;
}

// Also sets the rules that hold from this save on.
Draft TrainerFolder::draft_of(const TrainerSave& save) {
  const Inventory& inventory = catalog_.inventory();
  catalog_.set_rules(trainer_rules(inventory, save), save.ranking);
  const Entry* replaced = inventory.find(name_of(save));
  // A save below other steps is a rewind, or a new run in an old folder.
  const auto is_later = [&](const Entry& entry) { return entry.record.step > save.step; };
  return {save.step,
          save.metrics,
          replaced != nullptr && replaced->pinned,
          lineage_after(inventory, is_later),
          Shape::Directory,
          name_of(save),
          Collision::Refuse};
}

void TrainerFolder::rescue_pinned(const TrainerSave& save, const std::vector<Member>& members) {
  const Entry* old = catalog_.inventory().find(name_of(save));
  if (old == nullptr || !old->pinned || repeats(members, old->record)) {
    return;
  }
  // The Trainer would take any name that starts with "checkpoint-" for one of its own.
  const Path kept = folder().path / compose("pinned-step-{}.{}", save.step, old->record.commit);
  folder().fs.rename(folder().path / old->name, kept, Overwrite::No);
  folder().fs.sync_directory(folder().path);
  warn(compose("step {} is saved again with other weights, so its pinned checkpoint is now {}",
               save.step, quote_path(kept)));
  catalog_.rescan();
}

Checkpoint TrainerFolder::publish(const Path& written, const TrainerSave& save) {
  std::vector<Member> members = members_of(written);
  catalog_.rescan();
  rescue_pinned(save, members);
  Draft draft = draft_of(save);
  Checkpoint checkpoint;
  replace_folder(folder().fs, folder().path / name_of(save), [&] {
    const auto transaction = catalog_.begin(std::move(draft));
    if (with_nan_) {
      transaction->judge_divergence(catalog_.inventory(), *with_nan_, may_excuse_nan_);
    }
    transaction->adopt_folder(written, std::move(members));
    checkpoint = catalog_.commit(*transaction);
    published_ = checkpoint.commit;
  });
  return checkpoint;
}

void TrainerFolder::seal_as_writer(const TrainerSave& save) {
  const std::optional<std::uint64_t> published = std::exchange(published_, std::nullopt);
  const auto with_nan = std::exchange(with_nan_, std::nullopt);
  std::vector<Member> members = members_of(folder().path / name_of(save));
  vouched_.clear();
  const Entry* entry = catalog_.inventory().find(name_of(save));
  if (entry == nullptr || entry->record.commit != published || entry->record.members != members) {
    Record record = catalog_.begin_in_place(draft_of(save));
    record.members = std::move(members);
    if (with_nan) {
      judge_divergence(catalog_.inventory(), *with_nan, record, may_excuse_nan_);
    }
    folder().fs.sync_directory(folder().path);
    catalog_.commit_in_place(std::move(record), Shape::Directory, Integrity::sound());
  }
  retire(save);
}

void TrainerFolder::retire(const TrainerSave& save) {
  const Inventory& inventory = catalog_.inventory();
  // The rules depend on which checkpoints count, so damage that retiring finds has them chosen
  // anew.
  const auto count_damaged = [&] {
    return std::ranges::count(inventory.entries(), EntryStatus::Damaged, &Entry::status);
  };
  for (auto damaged = count_damaged();; damaged = count_damaged()) {
    // The Trainer will load its best by name, even where the recorded scores point to another.
    const auto spares = [&](const Entry& entry) {
      return entry.name == save.best || count_damaged() != damaged;
    };
    catalog_.retirer().apply_retention({RetentionOptions::Reach::AnyRules, {}, spares});
    if (count_damaged() == damaged) {
      return;
    }
    catalog_.set_rules(trainer_rules(inventory, save), save.ranking);
  }
}

std::optional<Path> newest_sound_trainer_checkpoint(FileSystem& fs, const Path& path) {
  fs.revalidate(absolute_path(path));
  if (!fs.stat(path, Links::Resolve)) {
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
  for (const Path& checkpoint : being_replaced(fs, folder.path)) {
    if (!fs.stat(checkpoint, Links::Keep)) {
      warn(compose("passing over {}, which was being replaced. To use it, rename {} to that",
                   quote_path(checkpoint), quote_path(set_aside_path(checkpoint))));
    }
  }
  const auto unsealed = find_unsealed(inventory);
  auto candidates = trainer_candidates(inventory, unsealed);
  // The Trainer would resume from a slim one with a new optimizer, and say nothing.
  const auto is_slim = [](const TrainerCandidate& each) {
    return each.entry != nullptr && each.entry->record.is_slim();
  };
  const bool has_slim = std::erase_if(candidates, is_slim) > 0;
  if (has_slim && candidates.empty()) {
    fail<DamagedError>("cannot resume {}, because its whole checkpoints are gone. {}",
                       quote_path(folder.path), kRemedyWithSlim);
  }
  std::stable_partition(candidates.begin(), candidates.end(),
                        std::not_fn(&TrainerCandidate::diverged));
  if (candidates.empty() && fs.stat(folder.path / "trainer_state.json", Links::Resolve) &&
      folder.path.filename().native().starts_with("checkpoint-")) {
    fail<UsageError>("{} is one checkpoint; pass the output_dir that holds it",
                     quote_path(folder.path));
  }
  std::vector<std::string> names(candidates.size());
  std::ranges::transform(candidates, names.begin(), &TrainerCandidate::name);
  const Fallback fallback(names,
                          [&](std::size_t at) { return problem_of(folder, candidates[at]); });
  if (const auto at = fallback.chosen()) {
    warn_of_choice(folder.path / names[*at], candidates[*at], candidates, fallback.passed_over());
    return folder.path / names[*at];
  }
  if (candidates.size() == 1 && awaits_first_seal(inventory)) {
    warn(compose("starting from the beginning, because the first save in {} did not finish:{}",
                 quote_path(folder.path), fallback.passed_over()));
  } else {
    fallback.require_sound(
        "resume " + quote_path(folder.path),
        has_slim ? kRemedyWithSlim
                 : "Restore a copy of one, pass its path to the Trainer if you trust it, "
                   "or move them away to start over");
  }
  return std::nullopt;
}

void check_named_checkpoint(FileSystem& fs, const Path& path) {
  if (!fs.stat(path / kManifestName, Links::Resolve)) {
    return;
  }
  if (const Report report = verify_checkpoint(fs, path); !report.ok()) {
    warn(compose("resuming from {}, which is damaged: {}", quote_path(path),
                 report.problems.front()));
  } else if (const auto record = record_at(fs, path); record && record->is_slim()) {
    warn(compose("the resume is not exact: {} is slim, and has only {}", quote_path(path),
                 quote_some(record->slim)));
  }
}

void check_loaded_best(FileSystem& fs, const Path& path) {
  const auto seal = fs.stat(path / kManifestName, Links::Resolve);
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
