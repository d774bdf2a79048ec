#include "foreign/layouts/survey.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "catalog/retention/ranking.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "format/dcp/metadata.hpp"
#include "value/messages.hpp"

namespace waypost::layouts {
namespace {

// Those with the surest signs come first.
constexpr std::array kLayouts = {&kAccelerate, &kHuggingFace, &kLightning, &kJoeyNmt, &kMuZero,
                                 &kScored,     &kMultiModel,  &kQuCumber,  &kPlain};

void sort_by_step(std::vector<Found>& checkpoints) {
  const auto key = [](const Found& found) {
    return std::tuple(!found.step, found.step, names_the_latest(found.id), found.modified_ns,
                      std::string_view(found.id));
  };
  std::sort(checkpoints.begin(), checkpoints.end(),
            [&](const Found& a, const Found& b) { return key(a) < key(b); });
}

std::vector<std::string> rank_ids(const Survey& survey, const Best& rule, bool later_wins_ties) {
  std::vector<Scored> scored;
  scored.reserve(survey.checkpoints.size());
  for (const Found& found : survey.checkpoints) {
    scored.push_back({score_of(found.is_sound() ? found.metrics : Metrics(), rule),
                      found.step.value_or(kNoStep)});
  }
  std::vector<std::string> ids;
  for (const std::size_t at : rank(scored, rule.mode, later_wins_ties)) {
    ids.push_back(survey.checkpoints[at].id);
  }
  return ids;
}

void drop_unless_sound(Survey& survey, std::optional<std::string>& id, std::string_view role) {
  if (!id) {
    return;
  }
  const auto found = std::find_if(survey.checkpoints.begin(), survey.checkpoints.end(),
                                  [&](const Found& other) { return other.id == *id; });
  const bool gone = found == survey.checkpoints.end();
  if (gone || !found->is_sound()) {
    survey.notes.push_back(compose("{} is recorded as {}, but {}", quote(*id), role,
                                   gone ? "is gone" : "cannot be loaded"));
    id.reset();
  }
}

void choose_latest(Survey& survey) {
  std::vector<std::string> stepless;
  for (const Found& found : survey.checkpoints) {
    if (found.is_sound() && found.step) {
      survey.latest = found.id;
    } else if (found.is_sound()) {
      stepless.push_back(found.id);
    }
  }
  if (!survey.latest && stepless.size() == 1) {
    survey.latest = stepless.front();
  } else if (!stepless.empty()) {
    survey.notes.push_back(
        compose("no step is known for {}, which may be newer", quote_some(stepless)));
  }
}

void choose_best(Survey& survey, const Layout& layout) {
  if (!survey.metric || !survey.mode) {
    return;
  }
  survey.ranked = rank_ids(survey, Best(1, *survey.metric, *survey.mode), layout.later_wins_ties);
  if (survey.best) {
    return;
  }
  if (!survey.ranked.empty()) {
    survey.best = survey.ranked.front();
  }
  std::vector<std::string> unscored;
  for (const Found& found : survey.checkpoints) {
    if (found.is_sound() && !found.metrics.contains(*survey.metric)) {
      unscored.push_back(found.id);
    }
  }
  if (!unscored.empty()) {
    survey.notes.push_back(
        compose("no {} is known for {}", quote(*survey.metric), quote_some(unscored)));
  }
}

std::vector<Logged> history_of(const std::vector<Found>& checkpoints) {
  std::vector<Logged> history;
  for (const Found& found : checkpoints) {
    if (found.is_sound() && found.step && (history.empty() || history.back().step < *found.step)) {
      history.push_back({*found.step, found.metrics});
    }
  }
  return history;
}

// The names directly in the folder that belong to no checkpoint.
std::vector<std::string> unclaimed(const Scan& scan, const Survey& survey) {
  std::unordered_set<std::string> claimed;
  for (const Found& found : survey.checkpoints) {
    claimed.insert(found.id);
    for (const std::string& file : found.files) {
      claimed.insert(file.substr(0, file.find('/')));
    }
  }
  std::vector<std::string> names = scan.files;
  names.insert(names.end(), scan.folders.begin(), scan.folders.end());
  names.insert(names.end(), scan.foreign_folders.begin(), scan.foreign_folders.end());
  std::erase_if(names, [&](const std::string& name) { return claimed.contains(name); });
  std::sort(names.begin(), names.end());
  return names;
}

Survey read_as(const Layout& layout, const Scan& scan, const std::optional<Best>& ranking) {
  Survey survey = layout.read(scan);
  survey.layout = layout.name;
  sort_by_step(survey.checkpoints);
  sort_by_step(survey.strays);
  if (ranking) {
    survey.metric = ranking->metric;
    survey.mode = ranking->mode;
    survey.best.reset();
    survey.ranking_note.clear();
  }
  drop_unless_sound(survey, survey.best, "best");
  drop_unless_sound(survey, survey.latest, "latest");
  choose_best(survey, layout);
  if (!survey.latest) {
    choose_latest(survey);
  }
  if (survey.history.empty()) {
    survey.history = history_of(survey.checkpoints);
  }
  for (const std::string& link : scan.dangling) {
    survey.notes.push_back(compose("the link {} leads nowhere", quote(link)));
  }
  survey.other_files = unclaimed(scan, survey);
  return survey;
}

// One stray file of another layout must not hide all the rest.
bool explains_most(const Survey& survey, const Scan& scan) {
  std::size_t claimed = 0;
  for (const Found& found : survey.checkpoints) {
    claimed += found.files.size();
  }
  std::size_t left = 0;
  for (const CheckpointFile& file : scan.checkpoints) {
    if (!names_the_best(file.name) && !names_the_latest(file.name) &&
        std::binary_search(survey.other_files.begin(), survey.other_files.end(), file.name)) {
      ++left;
    }
  }
  return claimed >= left;
}

const Layout& layout_named(std::string_view name) {
  for (const Layout* known : kLayouts) {
    if (known->name == name) {
      return *known;
    }
  }
  fail<UsageError>("there is no layout named {}", quote(name));
}

}  // namespace

Survey survey_folder(const Folder& folder, const std::optional<Best>& ranking) {
  if (const Folder above{folder.fs, folder.path.parent_path()};
      is_dcp_folder(folder.fs, folder.path)) {
    const std::string name = folder.path.filename();
    Scan alone{above};
    alone.checkpoints.push_back({name, dcp_files(above, name)});
    return read_as(kPlain, alone, ranking);
  }
  Scan scan = scan_folder(folder);
  // Only for looking: a catalog, which asks `survey_as`, must not take these in.
  for (const std::string& name : scan.folders) {
    if (auto members = dcp_files(folder, name); !members.empty()) {
      scan.checkpoints.push_back({name, std::move(members)});
    }
  }
  for (const Layout* layout : kLayouts) {
    if (layout->matches(scan)) {
      if (Survey survey = read_as(*layout, scan, ranking); explains_most(survey, scan)) {
        return survey;
      }
    }
  }
  return read_as(kPlain, scan, ranking);
}

bool is_read_from_above(const Folder& folder) {
  if (folder.path.filename() != kCheckpointsFolder) {
    return false;
  }
  Scan above{Folder{folder.fs, folder.path.parent_path()}};
  above.folders = {kCheckpointsFolder};
  return kAccelerate.matches(above) || kLightning.matches(above);
}

Survey survey_as(std::string_view layout, const Folder& folder,
                 const std::optional<Best>& ranking) {
  return read_as(layout_named(layout), scan_folder(folder), ranking);
}

Found describe_as(std::string_view layout, std::string_view id) {
  const auto describe = layout_named(layout).describe;
  return describe == nullptr ? Found() : describe(id);
}

}  // namespace waypost::layouts
