// SharedStorage: one "model.checkpoint" that each save replaces, with no score to rank by.
#include <algorithm>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"

namespace waypost::layouts {
namespace {

constexpr const char* kName = "model.checkpoint";
constexpr const char* kStepKey = "training_step";

bool has_file(const Scan& scan) {
  return std::binary_search(scan.files.begin(), scan.files.end(), kName);
}

bool is_muzero(const Scan& scan) {
  return scan.checkpoints.size() == 1 && has_file(scan) &&
         FileProbe(scan.folder, {kName}).step(kStepKey).has_value();
}

Survey read_muzero(const Scan& scan) {
  Survey survey;
  if (has_file(scan)) {
    FileProbe probe(scan.folder, {kName});
    Metrics metrics = probe.numbers();
    metrics.erase(kStepKey);
    Found& found = survey.checkpoints.emplace_back(probe.found());
    found.step = probe.step(kStepKey);
    found.metrics = std::move(metrics);
  }
  return survey;
}

}  // namespace

const Layout kMuZero = {"muzero", is_muzero, read_muzero};

}  // namespace waypost::layouts
