// Accelerate's `save_state`: a folder for each save. Automatic naming gives
// "checkpoints/checkpoint_<count>", and example scripts give "step_<step>", "epoch_<epoch>" or
// "checkpoint-<step>". Nothing is renamed, and the files are written in this order:
//   1. The weights, and the states of optimizers, schedulers, loaders and the scaler.
//   2. "random_states_<rank>.pkl", by each rank.
//   3. "custom_checkpoint_<index>.pkl", for each registered object.
#include "foreign/layouts/accelerate.hpp"

#include <algorithm>
#include <array>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "foreign/layouts/trainer_state.hpp"
#include "value/messages.hpp"

namespace waypost::layouts {
namespace {

constexpr const char* kFirstRandomStates = "random_states_0.pkl";

struct SaveNaming {
  std::string_view prefix;
  const char* note;  // Null if the number is a step.
};

// Where a folder has several, the steps are the numbers of the first.
constexpr std::array<SaveNaming, 4> kSaveNamings = {
    {{"step_", nullptr},
     {"checkpoint-", nullptr},
     {"checkpoint_", "steps are the numbers in the names, which count saves"},
     {"epoch_", "steps are the numbers in the names, which count epochs"}}};

struct SaveName {
  std::size_t naming = 0;  // A position in kSaveNamings.
  std::int64_t number = 0;
};

std::optional<SaveName> parse_save_name(std::string_view name) {
  for (std::size_t at = 0; at < kSaveNamings.size(); ++at) {
    if (const auto number = parse_step(between(name, kSaveNamings[at].prefix, "").value_or(""))) {
      return SaveName{at, *number};
    }
  }
  return std::nullopt;
}

bool is_random_states(std::string_view name) {
  return between(name, "random_states_", ".pkl").has_value();
}

bool is_custom_state(std::string_view name) {
  return between(name, "custom_checkpoint_", ".pkl").has_value();
}

bool is_first_file(std::string_view name) {
  return between(name, "model", ".safetensors") || between(name, "pytorch_model", ".bin");
}

// Neither the extension nor the contents of one of these show what it is, once it is empty.
bool is_torch_state(std::string_view name) {
  constexpr std::array kStems = {"pytorch_model", "optimizer", "scheduler", "dl_state_dict"};
  return is_random_states(name) || is_custom_state(name) ||
         std::ranges::any_of(kStems, [&](const char* stem) {
           return between(name, stem, ".bin") && name.find("-of-") == name.npos;
         });
}

bool has_name_among(std::span<const std::string> names, std::string_view wanted) {
  return std::ranges::find(names, wanted) != names.end();
}

// Empty if it is gone or private, which shows when it is examined.
std::vector<std::string> names_in_save(const Folder& folder, const Path& name) {
  try {
    return folder.fs.list(folder.path / name);
  } catch (const IoError&) {
    return {};
  }
}

bool has_file_in(const Folder& folder, const std::string& name, const char* file) {
  try {
    return has_type(folder.fs, folder.path / name / file, FileType::Regular);
  } catch (const IoError&) {
    return false;
  }
}

bool is_surely_a_save(const Folder& folder, const std::string& name) {
  return parse_save_name(leaf_of(name))
             ? is_accelerate_checkpoint(folder.path / name, names_in_save(folder, name))
             : has_file_in(folder, name, kFirstRandomStates);
}

// Beside real saves, any folder with a save's name is one, unless it is an export or a run.
bool may_be_a_save(const Folder& folder, const std::string& name) {
  return is_surely_a_save(folder, name) ||
         (parse_save_name(leaf_of(name)) && !has_file_in(folder, name, "config.json") &&
          !has_file_in(folder, name, "adapter_config.json") &&
          !has_file_in(folder, name, ".waypost/settings"));
}

// The scan with what "checkpoints" holds, if all the folders in there may be saves.
Scan with_automatic_folder(Scan scan) {
  if (!has_name_among(scan.folders, kCheckpointsFolder)) {
    return scan;
  }
  const auto is_save = [&](const std::string& name) {
    return is_surely_a_save(scan.folder, (Path(kCheckpointsFolder) / name).native());
  };
  if (std::ranges::none_of(names_in_save(scan.folder, kCheckpointsFolder), is_save)) {
    return scan;
  }
  const Scan inside = scan_folder(scan.folder, kCheckpointsFolder);
  if (std::ranges::all_of(inside.folders,
                          [&](const auto& name) { return may_be_a_save(scan.folder, name); })) {
    std::ranges::copy(inside.folders, std::back_inserter(scan.folders));
    std::ranges::copy(inside.checkpoints, std::back_inserter(scan.checkpoints));
  }
  return scan;
}

// For each of `saves`, the one beside it that is named in the same way, with the next lower number.
std::map<std::string, std::string> earlier_saves(std::span<const std::string> saves) {
  std::map<std::tuple<Path, std::size_t, std::int64_t>, std::string> ordered;
  for (const std::string& save : saves) {
    if (const auto name = parse_save_name(leaf_of(save))) {
      ordered[{Path(save).parent_path(), name->naming, name->number}] = save;
    }
  }
  std::map<std::string, std::string> earlier;
  for (auto each = ordered.begin(); each != ordered.end() && std::next(each) != ordered.end();
       ++each) {
    const auto& [key, save] = *std::next(each);
    if (std::get<0>(key) == std::get<0>(each->first) &&
        std::get<1>(key) == std::get<1>(each->first)) {
      earlier[save] = each->second;
    }
  }
  return earlier;
}

// `earlier` holds the names in the save before it. Nothing else tells what a save should have.
void fill_save(Found& found, const Folder& folder, std::span<const std::string> earlier) {
  const Scan inside = scan_folder(folder, found.id);
  add_members(found, inside);
  std::vector<std::string> names;
  for (const std::string& file : inside.files) {
    names.emplace_back(leaf_of(file));
    if (is_torch_state(names.back()) &&
        std::ranges::count(inside.checkpoints, file, &CheckpointFile::name) == 0) {
      FileProbe(folder, {file}).blame(found);
    }
  }
  if (std::ranges::none_of(names, is_random_states)) {
    fail<DamagedError>("{} is missing; was the save cut off?", quote(kFirstRandomStates));
  }
  for (const std::string& name : earlier) {
    if (is_custom_state(name) && !has_name_among(names, name)) {
      fail<DamagedError>("{} is missing, which the save before it has; was the save cut off?",
                         quote(name));
    }
  }
}

Found examine_save(const Folder& folder, const std::string& id,
                   std::span<const std::string> earlier) {
  Found found;
  found.id = id;
  try {
    fill_save(found, folder, earlier);
  } catch (const Error& error) {
    blame_on(found, error);
  }
  return found;
}

// A job may have gone on with fewer processes, and `load_state` does without, so this is no damage.
void note_missing_ranks(Survey& survey, const Found& found, std::span<const std::string> earlier) {
  const auto ranks = std::ranges::count_if(
      found.files, [](const std::string& file) { return is_random_states(leaf_of(file)); });
  if (const auto before = std::ranges::count_if(earlier, is_random_states);
      found.is_sound() && ranks < before) {
    survey.notes.push_back(compose("{} has the random states of {} of the {} processes before it",
                                   quote(found.id), ranks, before));
  }
}

bool has_saves(const Scan& scan) {
  const auto is_trainers = [&](const std::string& name) {
    return trainer_step(name) && has_file_in(scan.folder, name, kTrainerStateName);
  };
  return std::ranges::none_of(scan.folders, is_trainers) &&
         std::ranges::any_of(scan.folders,
                             [&](const auto& name) { return is_surely_a_save(scan.folder, name); });
}

bool is_accelerate(const Scan& scan) { return has_saves(with_automatic_folder(scan)); }

Survey read_accelerate(const Scan& outer) {
  const Scan scan = with_automatic_folder(outer);
  Survey survey = kPlain.read(scan);  // Scripts leave their final weights beside the saves.
  survey.latest.reset();
  survey.notes.clear();
  std::vector<std::string> saves;
  std::size_t naming = kSaveNamings.size();
  for (const std::string& name : scan.folders) {
    if (may_be_a_save(scan.folder, name) &&
        std::ranges::count(scan.checkpoints, name, &CheckpointFile::name) == 0) {
      saves.push_back(name);
      naming = std::min(naming, parse_save_name(leaf_of(name)).value_or(SaveName{naming}).naming);
    }
  }
  const auto earlier = earlier_saves(saves);
  for (const std::string& save : saves) {
    const auto before = earlier.contains(save) ? names_in_save(scan.folder, earlier.at(save))
                                               : std::vector<std::string>();
    Found& found = survey.checkpoints.emplace_back(examine_save(scan.folder, save, before));
    if (const auto name = parse_save_name(leaf_of(save)); name && name->naming == naming) {
      found.step = name->number;
    }
    note_missing_ranks(survey, found, before);
  }
  if (naming < kSaveNamings.size() && kSaveNamings[naming].note != nullptr) {
    survey.notes.emplace_back(kSaveNamings[naming].note);
  }
  return survey;
}

}  // namespace

bool has_accelerate_name(std::string_view name) { return parse_save_name(name).has_value(); }

bool is_accelerate_checkpoint(const Path& path, std::span<const std::string> names) {
  if (has_name_among(names, kTrainerStateName) || has_name_among(names, kManifestName)) {
    return false;
  }
  if (std::ranges::any_of(names, is_random_states)) {
    return true;
  }
  // The rest were cut off. A Trainer with FSDP writes "optimizer.bin" too.
  const std::string name = path.filename();
  if (!has_accelerate_name(name) || trainer_step(name)) {
    return false;
  }
  const bool is_automatic =
      name.starts_with("checkpoint_") && path.parent_path().filename() == kCheckpointsFolder;
  return has_name_among(names, "optimizer.bin") ||
         (is_automatic && std::ranges::all_of(names, is_first_file));
}

bool is_listed_accelerate_checkpoint(const Folder& checkpoint) {
  const std::vector<std::string> names = names_in_save(checkpoint, ".");
  if (is_accelerate_checkpoint(checkpoint.path, names)) {
    return true;
  }
  Scan above{Folder{checkpoint.fs, checkpoint.path.parent_path()}};
  if (has_name_among(names, kTrainerStateName) || has_name_among(names, kManifestName) ||
      !may_be_a_save(above.folder, checkpoint.path.filename())) {
    return false;
  }
  above.folders = names_in_save(above.folder, ".");
  return has_saves(above);
}

Found examine_accelerate_checkpoint(const Folder& checkpoint) {
  const Folder above{checkpoint.fs, checkpoint.path.parent_path()};
  const auto earlier = earlier_saves(names_in_save(above, "."));
  const auto before = earlier.find(checkpoint.path.filename());
  return examine_save(
      checkpoint, ".",
      before == earlier.end() ? std::vector<std::string>() : names_in_save(above, before->second));
}

const Layout kAccelerate = {"accelerate", is_accelerate, read_accelerate};

}  // namespace waypost::layouts
