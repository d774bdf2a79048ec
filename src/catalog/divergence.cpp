#include "catalog/divergence.hpp"

#include <algorithm>

#include "format/nan_search.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Even if each byte must be escaped, this leaves room for the filter.
constexpr std::size_t kLongestTensorPath = 150;

// Nobody has searched these checkpoints, so the oldest one stands in for the first save.
std::vector<std::string> with_nan_in_oldest(const Folder& folder, Entries ancestors,
                                            std::span<const std::string> paths) {
  for (const Entry* entry : ancestors) {
    try {
      return stored_with_nan(Reader(folder.fs, folder.path / entry->name, Check::WhatIsRead),
                             {paths.begin(), paths.end()});
    } catch (const Error&) {
      continue;  // That must not fail the save.
    }
  }
  return {};
}

// Those of `with_nan` that have held NaN in every save that leads to this one.
std::vector<std::string> excused_among(const Inventory& inventory, const Record& record,
                                       std::vector<std::string> with_nan) {
  auto ancestors = with_nan.empty() ? std::vector<const Entry*>() : inventory.current();
  std::erase_if(ancestors, [&](const Entry* entry) {
    return record.lineage.abandons(entry->record.commit) || entry->name == record.name;
  });
  for (auto entry = ancestors.rbegin(); entry != ancestors.rend(); ++entry) {
    if (const auto& filter = (*entry)->record.nan_at_start) {
      std::erase_if(with_nan, [&](const std::string& path) { return !filter->may_contain(path); });
      return with_nan;
    }
  }
  return ancestors.empty() ? with_nan : with_nan_in_oldest(inventory.folder(), ancestors, with_nan);
}

}  // namespace

void judge_divergence(const Inventory& inventory, std::span<const std::string> with_nan,
                      Record& record, bool may_excuse) {
  NameFilter& excused = record.nan_at_start.emplace();
  if (may_excuse) {
    for (const std::string& path :
         excused_among(inventory, record, {with_nan.begin(), with_nan.end()})) {
      excused.add(path);
    }
  }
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
          ? "Of the checkpoints that Waypost saved, no good one is left"
          : compose("The last good step is {}, which is kept. Stop the job, and resume from there",
                    good->record.step)));
}

std::string early_divergence_text(const Path& folder) {
  return compose(
      "most trained tensors have held NaN since the first save in {}, so training probably failed "
      "before that save, and none of these checkpoints is good. Stop the job, and start it again "
      "in another folder, with a lower rate",
      quote_path(folder));
}

std::string divergence_text(const Record& record) {
  return quote(record.nan_tensor) + " holds NaN";
}

std::string no_good_checkpoint_text(const Path& path, const Record& record) {
  return compose("{} has diverged, and no good checkpoint can take its place: {}", quote_path(path),
                 divergence_text(record));
}

}  // namespace waypost
