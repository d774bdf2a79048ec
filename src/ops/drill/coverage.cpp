#include "ops/drill/coverage.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "catalog/inventory.hpp"
#include "ops/drill/entries.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

// Returns nothing if no entry counts epochs, or the batches within one.
std::optional<bool> has_epoch_end(const Reference& reference) {
  std::optional<bool> found;
  std::map<std::pair<Path, std::string>, std::int64_t> earlier;
  for (const Save& save : reference.saves()) {
    for (const auto& [key, text] : outline_of_checkpoint(save.copy).values) {
      const bool counts_epochs = key == "epoch" || key.ends_with(".epoch");
      if (!counts_epochs && !key.ends_with("._num_yielded") && !key.ends_with("._snapshot_step")) {
        continue;
      }
      const std::int64_t count = std::strtoll(text.c_str(), nullptr, 10);
      const auto [known, is_first] = earlier.try_emplace({save.run, key}, count);
      const std::int64_t before = std::exchange(known->second, count);
      found = found.value_or(false) || (counts_epochs ? count != before : count < before);
    }
  }
  return found;
}

// The metric of a Best rule that no save has. The evaluation that gives it has then not run.
std::optional<std::string> unreported_metric(const Reference& reference) {
  std::set<std::string> wanted;
  Metrics reported;
  std::set<Path> runs;
  for (const Save& save : reference.saves()) {
    runs.insert(save.run);
  }
  for (const Path& run : runs) {
    Inventory inventory(Folder{real_file_system(), run});
    inventory.rescan();
    for (Checkpoint& each : inventory.history()) {  // With the metrics that were reported late.
      reported.merge(each.metrics);
    }
    for (const KeepRule& rule : inventory.rules()) {
      if (const auto* best = std::get_if<Best>(&rule)) {
        wanted.insert(best->metric);
      }
    }
  }
  std::erase_if(wanted, [&](const std::string& metric) { return reported.contains(metric); });
  return wanted.empty() ? std::nullopt : std::optional(*wanted.begin());
}

}  // namespace

std::vector<Change> moving_entries(const Reference& reference) {
  std::vector<Change> moving;
  for (const Save& save : reference.saves()) {
    const auto saves = reference.saves_of(save.run);
    if (&save == saves.front() && saves.size() > 1) {
      std::ranges::move(compare_checkpoints(save.copy, saves.back()->copy),
                        std::back_inserter(moving));
    }
  }
  return moving;
}

std::vector<std::string> describe_gaps(const Reference& reference, const Noise& noise,
                                       bool is_whole_job) {
  std::vector<std::string> gaps;
  if (std::ranges::none_of(moving_entries(reference), [&](const Change& change) {
        const Role role = role_of(change);
        return role != Role::Step && role != Role::Metric && role != Role::GlobalGenerator &&
               !noise.covers(change);
      })) {
    gaps.emplace_back(
        "No tracked value changed between these saves, so they prove little. Check that the model "
        "is tracked, and that the loop changes it in place.");
  }
  if (!is_whole_job) {
    const std::optional<bool> has_end = has_epoch_end(reference);
    gaps.push_back(compose("Nothing after step {} was tried. {}", reference.saves().back().step,
                           !has_end   ? "If no epoch ends by then, raise --saves or use less data, "
                                        "since many flaws show only there."
                           : *has_end ? "An epoch ended within these saves."
                                      : "No epoch ended within these saves, and many flaws show "
                                        "only there: raise --saves, or use less data."));
  }
  if (const auto metric = unreported_metric(reference)) {
    gaps.push_back(compose(
        "No save had the metric {}, so the job's evaluation was not tried. Make it evaluate within "
        "these steps, or raise --saves.",
        quote(*metric)));
  }
  if (reference.saves().size() > reference.stops()) {
    gaps.emplace_back("The job makes several saves of one step, and was not killed between them.");
  }
  return gaps;
}

}  // namespace waypost::drill
