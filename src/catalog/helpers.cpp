#include "catalog/helpers.hpp"

#include <algorithm>
#include <set>

namespace waypost {
namespace {

constexpr std::string_view kSeveralModels = "multimodel";

std::set<std::string_view> models_in(const Entry& entry) {
  std::set<std::string_view> models;
  for (const Member& member : entry.record.members) {
    if (const std::string_view name = member.name; name.starts_with("model_")) {
      models.insert(name.substr(0, name.rfind('_')));
    }
  }
  return models;
}

}  // namespace

bool may_be_named_by(const Convention& convention, std::string_view file) {
  if (convention.layout == kSeveralModels) {
    return file.starts_with("model_") || file.starts_with("opt_");
  }
  if (convention.layout == "scored") {
    return file.starts_with("ckpt_");
  }
  if (convention.layout == "joeynmt") {
    return file.ends_with(".ckpt") && file.front() >= '0' && file.front() <= '9';
  }
  return true;
}

bool is_ruled_by(const Convention& convention, const Entry& entry) {
  const std::string& layout = convention.layout;
  if (layout == kSeveralModels) {
    // A ModelSaver's group is named after its one file.
    const auto& members = entry.record.members;
    return entry.shape == Shape::Group && !members.empty() && members.front().name != entry.name;
  }
  if (layout == "scored" || layout == "joeynmt") {
    return entry.shape == Shape::File && may_be_named_by(convention, entry.name);
  }
  return layout != "qucumber" && layout != "plain";  // A ModelSaver has neither rules nor links.
}

bool has_committed(const Inventory& inventory, const Convention& convention) {
  const auto& entries = inventory.entries();
  return std::any_of(entries.begin(), entries.end(), [&](const Entry& entry) {
    return entry.record.commit > 0 && entry.status != EntryStatus::Copy &&
           is_ruled_by(convention, entry);
  });
}

std::vector<const Entry*> ruled_entries(const Inventory& inventory) {
  auto entries = inventory.current();
  if (const Convention& convention = inventory.settings().convention; !convention.layout.empty()) {
    std::erase_if(entries, [&](const Entry* entry) { return !is_ruled_by(convention, *entry); });
  }
  return entries;
}

bool hold_different_models(const Convention& convention, std::span<const Entry* const> entries) {
  return convention.layout == kSeveralModels &&
         std::any_of(entries.begin(), entries.end(), [&](const Entry* entry) {
           return models_in(*entry) != models_in(*entries.front());
         });
}

Lineage next_lineage(const Inventory& inventory, std::uint64_t last_commit, bool afresh) {
  const Entry* head = inventory.head();
  if (head == nullptr) {
    return {};
  }
  if (!afresh) {
    return {head->record.commit, head->record.lineage.abandoned};
  }
  Lineage lineage;
  std::uint64_t first = 1;
  const auto abandon_before = [&](std::uint64_t commit) {
    if (first < commit) {
      lineage.abandoned.push_back({first, commit - 1});
    }
    first = commit + 1;
  };
  for (const Entry* entry : inventory.current()) {
    if (!is_ruled_by(inventory.settings().convention, *entry)) {
      abandon_before(entry->record.commit);
    }
  }
  abandon_before(last_commit + 1);
  return lineage;
}

}  // namespace waypost
