// ModelSaver: the user's template around an epoch, or around "initial" for epoch 0. Without an
// initial file the template is unknown, and the folder is a plain one.
#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"

namespace waypost::layouts {
namespace {

constexpr std::string_view kInitial = "initial";

// Empty if there is none.
std::string_view initial_name(const Scan& scan) {
  for (const CheckpointFile& file : scan.checkpoints) {
    if (file.name.find(kInitial) != std::string::npos) {
      return file.name;
    }
  }
  return {};
}

std::optional<std::int64_t> epoch_of(std::string_view name, std::string_view initial) {
  if (name == initial) {
    return 0;
  }
  const std::size_t at = initial.rfind(kInitial);
  if (at == initial.npos) {
    return std::nullopt;
  }
  return parse_step(
      between(name, initial.substr(0, at), initial.substr(at + kInitial.size())).value_or(""));
}

bool is_qucumber(const Scan& scan) {
  const std::string_view initial = initial_name(scan);
  for (const CheckpointFile& file : scan.checkpoints) {
    if (!epoch_of(file.name, initial)) {
      return false;
    }
  }
  return !initial.empty();
}

Survey read_qucumber(const Scan& scan) {
  Survey survey;
  const std::string_view initial = initial_name(scan);
  for (const CheckpointFile& file : scan.checkpoints) {
    if (const auto epoch = epoch_of(file.name, initial)) {
      FileProbe probe(scan.folder, file);
      Metrics metrics = probe.numbers();
      metrics.erase("epoch");
      Found& found = survey.checkpoints.emplace_back(probe.found());
      found.step = epoch;
      found.metrics = std::move(metrics);
    }
  }
  return survey;
}

}  // namespace

const Layout kQuCumber = {"qucumber", is_qucumber, read_qucumber};

}  // namespace waypost::layouts
