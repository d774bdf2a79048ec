// Checkpoint: "model_<name>_<suffix>.pth" and "opt_<name>_<suffix>.pth". The files that share a
// suffix, such as "e020Xs0.928", are one checkpoint.
#include <algorithm>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "value/messages.hpp"

namespace waypost::layouts {
namespace {

// By suffix, the sorted members, as in "opt_encoder".
using Groups = std::map<std::string, std::vector<std::string>>;

Groups group_files(const Scan& scan) {
  Groups groups;
  for (const CheckpointFile& file : scan.checkpoints) {
    const std::string_view stem = between(file.name, "", ".pth").value_or("");
    const std::size_t gap = stem.rfind('_');
    if ((stem.starts_with("model_") || stem.starts_with("opt_")) && gap > stem.find('_')) {
      groups[std::string(stem.substr(gap + 1))].emplace_back(stem.substr(0, gap));
    }
  }
  for (auto& group : groups) {
    std::sort(group.second.begin(), group.second.end());
  }
  return groups;
}

std::string file_name(const std::string& member, const std::string& suffix) {
  return compose("{}_{}.pth", member, suffix);
}

Found parse_suffix(std::string_view suffix) {
  Found found;
  found.id = suffix;
  const std::size_t mark = suffix.find("Xs");
  const std::string_view epoch = suffix.substr(0, mark);
  found.step = parse_step(epoch.substr(epoch.starts_with("epoch") ? 5 : epoch.starts_with('e')));
  if (const auto score = parse_number(mark == suffix.npos ? "" : suffix.substr(mark + 2))) {
    found.metrics["score"] = *score;
  }
  return found;
}

// "model_epoch_10.pth" fits the pattern too, so ask for a score, or for files that go together.
bool is_multimodel(const Scan& scan) {
  const Groups groups = group_files(scan);
  std::size_t shared = 0;
  for (const auto& [suffix, members] : groups) {
    if (!parse_suffix(suffix).metrics.empty() || members.back().starts_with("opt_")) {
      return true;
    }
    shared += members.size() > 1 ? 1U : 0U;
  }
  return shared > 0 && 2 * shared >= groups.size();
}

// Nothing lists the members, so the fullest checkpoint stands for them.
std::vector<std::string> expected_members(const Groups& groups) {
  std::vector<std::string> fullest;
  for (const auto& group : groups) {
    if (group.second.size() > fullest.size()) {
      fullest = group.second;
    }
  }
  return fullest;
}

Survey read_multimodel(const Scan& scan) {
  Survey survey;
  const Groups groups = group_files(scan);
  const std::vector<std::string> expected = expected_members(groups);
  for (const auto& [suffix, members] : groups) {
    const auto absent = [&have = members](const std::string& member) {
      return !std::binary_search(have.begin(), have.end(), member);
    };
    const bool others = std::all_of(expected.begin(), expected.end(), absent);
    Found& found = (others ? survey.strays : survey.checkpoints).emplace_back(parse_suffix(suffix));
    for (const std::string& member : members) {
      add_file(found, scan.folder, file_name(member, suffix));
      FileProbe(scan.folder, {file_name(member, suffix)}).blame(found);
    }
    if (const auto lost = std::find_if(expected.begin(), expected.end(), absent);
        lost != expected.end()) {
      found.partial = found.is_sound();
      found.unreadable = false;
      found.foreign = false;
      found.problem = quote(file_name(*lost, suffix)) + " is missing";
    }
    if (others) {
      continue;
    }
    if (!found.metrics.empty()) {
      survey.metric = "score";
    }
    if (suffix == "best") {
      survey.best = suffix;
      survey.ranking_note = "best is taken from the suffix 'best'";
    }
  }
  if (survey.metric && !survey.best) {
    survey.mode = Mode::Max;
    survey.ranking_note = "a higher score is taken as better; the folder does not say";
  }
  return survey;
}

}  // namespace

const Layout kMultiModel = {"multimodel", is_multimodel, read_multimodel, false, parse_suffix};

}  // namespace waypost::layouts
