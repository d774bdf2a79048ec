#include "catalog/divergence.hpp"

#include <algorithm>

#include "format/nan_search.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Even if each byte must be escaped, this leaves room for the filter.
constexpr std::size_t kLongestTensorPath = 150;

// Nobody has searched these checkpoints, so the oldest one stands in for the first save.
std::vector<std::string> with_nan_in_oldest(const Inventory& inventory,
                                            std::span<const std::string> paths) {
  for (const Entry* entry : inventory.current()) {
    try {
      const Reader reader(inventory.folder().fs, inventory.folder().path / entry->name,
                          Check::WhatIsRead);
      return stored_with_nan(reader, {paths.begin(), paths.end()});
    } catch (const Error&) {
      continue;  // That must not fail the save.
    }
  }
  return {};
}

NameFilter nan_at_start(const Inventory& inventory, std::span<const std::string> with_nan) {
  const auto earlier = inventory.current();
  for (auto entry = earlier.rbegin(); entry != earlier.rend(); ++entry) {
    if (const auto& filter = (*entry)->record.nan_at_start) {
      return *filter;
    }
  }
  NameFilter filter;
  const auto add = [&](const std::string& path) { filter.add(path); };
  if (earlier.empty()) {
    std::ranges::for_each(with_nan, add);
  } else if (!with_nan.empty()) {
    std::ranges::for_each(with_nan_in_oldest(inventory, with_nan), add);
  }
  return filter;
}

}  // namespace

void judge_divergence(const Inventory& inventory, std::span<const std::string> with_nan,
                      Record& record) {
  const NameFilter& excused = record.nan_at_start.emplace(nan_at_start(inventory, with_nan));
  const auto first =
      std::ranges::find_if(with_nan, [&](const auto& path) { return !excused.may_contain(path); });
  record.nan_tensor =
      first == with_nan.end() ? "" : printable(*first).substr(0, kLongestTensorPath);
}

void warn_of_divergence(const Inventory& inventory) {
  auto earlier = inventory.current();
  if (earlier.empty() || !earlier.back()->record.has_diverged()) {
    return;
  }
  const Record& record = earlier.back()->record;
  earlier.pop_back();
  if (!earlier.empty() && earlier.back()->record.has_diverged()) {
    return;
  }
  const Entry* good = newest_resumable(earlier);
  warn(compose(
      "training has diverged: {} at step {} in {}. {}", divergence_text(record), record.step,
      quote_path(inventory.folder().path),
      good == nullptr
          ? "No good checkpoint is left to resume from"
          : compose("The last good step is {}, which is kept. Stop the job, and resume it with a "
                    "lower rate or another data order",
                    good->record.step)));
}

std::string divergence_text(const Record& record) {
  return quote(record.nan_tensor) + " holds NaN";
}

std::string no_good_checkpoint_text(const Path& path, const Record& record) {
  return compose("{} has diverged, and no good checkpoint can take its place: {}", quote_path(path),
                 divergence_text(record));
}

}  // namespace waypost
