// CheckpointManager: "ckpt_<score>_<step>.pt", where the step may be left out.
#include <algorithm>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "value/parse.hpp"

namespace waypost::layouts {
namespace {

struct Name {
  double score;
  std::optional<std::int64_t> step;
};

std::optional<Name> parse_name(std::string_view name) {
  const std::string_view fields = between(name, "ckpt_", ".pt").value_or("");
  const std::size_t gap = fields.find('_');
  if (gap == fields.npos) {
    return std::nullopt;
  }
  const std::string_view score_text = fields.substr(0, gap);
  const auto score = parse_number(score_text);
  const auto step = parse_whole<std::int64_t>(fields.substr(gap + 1));  // It may be negative.
  // A score has decimals: "ckpt_3_500.pt" is more likely an epoch and a step.
  if (!score || parse_step(score_text) || (!step && gap + 1 < fields.size())) {
    return std::nullopt;
  }
  return Name{*score, step};
}

Found describe_scored(std::string_view id) {
  Found found;
  if (const auto name = parse_name(id)) {
    found.step = name->step;
    found.metrics["score"] = name->score;
  }
  return found;
}

bool is_scored(const Scan& scan) {
  return std::any_of(scan.files.begin(), scan.files.end(),
                     [](const std::string& name) { return parse_name(name).has_value(); });
}

Survey read_scored(const Scan& scan) {
  Survey survey;
  survey.metric = "score";
  survey.mode = Mode::Min;
  for (const CheckpointFile& file : scan.checkpoints) {
    if (const auto name = parse_name(file.name)) {
      Found& found = survey.checkpoints.emplace_back(FileProbe(scan.folder, file).found());
      found.step = name->step;
      found.metrics["score"] = name->score;
    }
  }
  survey.ranking_note = "a lower score is taken as better, as CheckpointManager does";
  return survey;
}

}  // namespace

const Layout kScored = {"scored", is_scored, read_scored, true, describe_scored};

}  // namespace waypost::layouts
