#include "run/foreign_view.hpp"

#include <algorithm>
#include <set>

#include "foreign/ownership.hpp"
#include "foreign/unsealed.hpp"
#include "format/dcp/metadata.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Nothing unless the folder has checkpoints, and only another program saved them.
std::optional<layouts::Survey> survey_if_foreign(Inventory& inventory) {
  if (holds_a_run(inventory)) {
    return std::nullopt;
  }
  layouts::Survey survey = layouts::survey_folder(inventory.folder());
  if (survey.checkpoints.empty()) {
    return std::nullopt;
  }
  inventory.rescan();  // The survey may have met the first save of a run that has just begun.
  return holds_a_run(inventory) ? std::nullopt : std::optional(std::move(survey));
}

void add_sound(std::vector<Checkpoint>& checkpoints, const Path& folder,
               const std::vector<layouts::Found>& found) {
  for (const layouts::Found& each : found) {
    if (each.is_sound()) {
      const std::chrono::system_clock::time_point time{
          std::chrono::microseconds(each.modified_ns / 1000)};
      checkpoints.push_back(
          {folder / each.id, each.step.value_or(kNoStep), each.metrics, time, each.size});
    }
  }
}

// Those without a step come last.
void order_by_step(std::vector<Checkpoint>& checkpoints) {
  std::ranges::stable_sort(checkpoints, {}, [](const Checkpoint& each) {
    return std::pair(each.step == kNoStep, each.step);
  });
}

std::optional<Checkpoint> checkpoint_named(const ForeignView& view, const Path& folder,
                                           const std::optional<std::string>& name) {
  const auto found = name ? std::ranges::find(view.checkpoints, folder / *name, &Checkpoint::path)
                          : view.checkpoints.end();
  return found == view.checkpoints.end() ? std::nullopt : std::optional(*found);
}

ForeignView view_survey(const Folder& surveyed, const layouts::Survey& survey) {
  // A distributed checkpoint is listed by itself, under its own name.
  const Path folder =
      is_dcp_folder(surveyed.fs, surveyed.path) ? surveyed.path.parent_path() : surveyed.path;
  ForeignView view;
  add_sound(view.checkpoints, folder, survey.checkpoints);
  view.latest = checkpoint_named(view, folder, survey.latest);
  view.best = checkpoint_named(view, folder, survey.best);
  if (!survey.ranked.empty()) {
    view.worst = checkpoint_named(view, folder, survey.ranked.back());
  }
  if (survey.metric && !survey.metric->empty() && survey.mode) {
    view.ranking = Best(1, *survey.metric, *survey.mode);
  }
  view.history = view.checkpoints;
  std::set<std::int64_t> saved;
  for (const Checkpoint& each : view.checkpoints) {
    saved.insert(each.step);
  }
  for (const layouts::Logged& line : survey.history) {
    if (!saved.contains(line.step)) {
      view.history.push_back(
          {folder / compose("checkpoint-{}", line.step), line.step, line.metrics, {}});
    }
  }
  order_by_step(view.history);
  return view;
}

// As in `waypost ls`, only the sealed ones are ranked.
ForeignView view_partly_sealed(const Inventory& inventory,
                               const std::vector<layouts::Found>& unsealed) {
  const Path& folder = inventory.folder().path;
  ForeignView view;
  for (const Entry& entry : inventory.entries()) {
    if (entry.is_usable()) {
      view.checkpoints.push_back(to_checkpoint(inventory.folder(), entry));
    }
  }
  view.history = inventory.history();
  for (std::vector<Checkpoint>* each : {&view.checkpoints, &view.history}) {
    add_sound(*each, folder, unsealed);
    order_by_step(*each);
  }
  view.latest = checkpoint_named(view, folder, newest_trainer_name(inventory, unsealed));
  view.ranking = inventory.ranking_rule();
  if (const Entry* best = inventory.best()) {
    view.best = to_checkpoint(inventory.folder(), *best);
    view.worst = to_checkpoint(inventory.folder(), *inventory.ranked().back());
  }
  return view;
}

[[noreturn]] void refuse_foreign(const Folder& folder, const layouts::Survey& survey) {
  fail<UsageError>(
      "another program saved the checkpoints in {} ({} layout), so Waypost cannot pin, hold, "
      "follow, rewind, prune or report on them; to keep one, copy it, and to find new ones, read "
      "'checkpoints' "
      "again",
      quote_path(folder.path), survey.layout);
}

}  // namespace

std::optional<ForeignView> view_foreign(Inventory& inventory) {
  if (const auto survey = survey_if_foreign(inventory)) {
    return view_survey(inventory.folder(), *survey);
  }
  const auto unsealed = find_unsealed(inventory);
  if (std::ranges::none_of(unsealed, &layouts::Found::is_sound)) {
    return std::nullopt;
  }
  return view_partly_sealed(inventory, unsealed);
}

void require_own_checkpoints(Inventory& inventory) {
  if (const auto survey = survey_if_foreign(inventory)) {
    refuse_foreign(inventory.folder(), *survey);
  }
}

void require_followable(Inventory& inventory) {
  const Folder& folder = inventory.folder();
  const auto survey = survey_if_foreign(inventory);
  if (!survey) {
    return;
  }
  if (std::ranges::any_of(survey->checkpoints,
                          [](const layouts::Found& each) { return each.step.has_value(); })) {
    refuse_foreign(folder, *survey);
  }
  warn(compose("follow passes over the files in {}, which no run saved, and waits for a run there",
               quote_path(folder.path)));
}

}  // namespace waypost
