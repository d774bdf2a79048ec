// Any folder of checkpoint files, each of which stands alone.
#include <algorithm>
#include <array>
#include <set>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "value/messages.hpp"

namespace waypost::layouts {
namespace {

// Where a step may stand, in order of preference. The last is null, for the file's name.
constexpr auto kSources = [] {
  std::array<const char*, kStepEntries.size() + 1> sources{};
  std::copy(kStepEntries.begin(), kStepEntries.end(), sources.begin());
  return sources;
}();

using Steps = std::array<std::optional<std::int64_t>, kSources.size()>;

// One source serves all files, or epochs would be compared with steps. It is the one that tells
// the most of them apart.
std::optional<std::size_t> choose_source(const std::vector<Steps>& files,
                                         const std::vector<Found>& checkpoints) {
  std::optional<std::size_t> chosen;
  std::size_t most = 0;
  for (std::size_t source = 0; source < kSources.size(); ++source) {
    std::set<std::int64_t> distinct;
    bool any = false;
    for (std::size_t i = 0; i < files.size(); ++i) {
      const auto& step = files[i][source];
      any = any || step;
      if (step && checkpoints[i].is_sound()) {  // A torn file has only a name.
        distinct.insert(*step);
      }
    }
    if (distinct.size() > most || (any && !chosen)) {
      chosen = source;
      most = distinct.size();
    }
  }
  return chosen;
}

struct Named {
  std::string id;
  std::string name;  // Its own, or a link's.
};

// The checkpoint whose name claims a role, if there is just one.
std::optional<Named> named_as(const Scan& scan, const Survey& survey,
                              bool (*has_role)(std::string_view)) {
  std::set<std::string> ids;
  for (const Found& found : survey.checkpoints) {
    ids.insert(found.id);
  }
  std::map<std::string, std::string> name_by_id;
  for (const auto& [link, target] : scan.aliases) {
    if (has_role(link) && ids.contains(target)) {
      name_by_id[target] = link;
    }
  }
  for (const std::string& id : ids) {
    if (has_role(id)) {
      name_by_id[id] = id;
    }
  }
  if (name_by_id.size() != 1) {
    return std::nullopt;
  }
  return Named{name_by_id.begin()->first, name_by_id.begin()->second};
}

Survey read(const Scan& scan) {
  Survey survey;
  std::vector<Steps> steps;
  for (const CheckpointFile& file : scan.checkpoints) {
    FileProbe probe(scan.folder, file);
    Metrics metrics = probe.numbers();
    metrics.merge(named_numbers(file.name));
    Steps& own = steps.emplace_back();
    for (std::size_t source = 0; source < kSources.size(); ++source) {
      own[source] =
          kSources[source] == nullptr ? step_in_name(file.name) : probe.step(kSources[source]);
    }
    survey.checkpoints.emplace_back(probe.found()).metrics = std::move(metrics);
  }
  const auto source = choose_source(steps, survey.checkpoints);
  const char* key = source ? kSources[*source] : nullptr;
  bool all_have_steps = true;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    Found& found = survey.checkpoints[i];
    found.step = source ? steps[i][*source] : std::nullopt;
    if (!found.is_sound() && !found.step) {
      found.step = steps[i].back();
    }
    found.metrics.erase(key == nullptr ? "step" : key);
    all_have_steps = all_have_steps && (found.step || !found.is_sound());
  }
  if (source) {
    survey.notes.push_back("steps are taken from " +
                           (key == nullptr ? "the file names" : "the entry " + quote(key)));
  }
  if (const auto best = named_as(scan, survey, names_the_best)) {
    survey.best = best->id;
    survey.ranking_note = "best is taken from the name " + quote(best->name);
  }
  if (const auto latest = named_as(scan, survey, names_the_latest); latest && !all_have_steps) {
    survey.latest = latest->id;
    survey.notes.push_back("latest is taken from the name " + quote(latest->name));
  }
  return survey;
}

}  // namespace

const Layout kPlain = {"plain", [](const Scan& /*scan*/) { return true; }, read};

}  // namespace waypost::layouts
