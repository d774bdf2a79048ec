#include "catalog/holdings.hpp"

#include <algorithm>
#include <cerrno>

#include "catalog/layouts/scan.hpp"
#include "catalog/layouts/survey.hpp"

namespace waypost {
namespace {

HeldFile held_member(const Folder& folder, const Entry& entry, const Member& member) {
  HeldFile file{member.name, member_path(folder, entry, member), false};
  try {
    const auto info = folder.fs.stat(file.path, Follow::Yes);
    const bool cheap = member.sealed || member.taken_in;
    file.intact =
        info && info->size == member.size && (!cheap || is_member(folder.fs, file.path, member));
  } catch (const IoError& error) {
    if (error.code() != ENOENT) {  // Otherwise a writer has just moved it.
      throw;
    }
  }
  return file;
}

Holding holding_of(const Folder& folder, const Entry& entry) {
  const Record& record = entry.record;
  Holding holding{entry.name, {}, {}, record.metrics, record.commit, entry.standing, entry.problem};
  if (record.step != kNoStep) {
    holding.step = record.step;
  }
  holding.old = !record.members.empty() && record.members.front().taken_in;
  if (entry.shape == Shape::File) {
    holding.files.push_back({entry.name, folder.path / entry.name, entry.problem.empty()});
    return holding;
  }
  for (const Member& member : record.members) {
    holding.files.push_back(held_member(folder, entry, member));
  }
  return holding;
}

Holding holding_of(const Folder& folder, const layouts::Found& found) {
  Holding holding{found.id, {}, found.step, found.metrics};
  holding.old = true;
  holding.was_best = found.was_best;
  // Only the caller knows which files it needs.
  if (!found.is_sound() && !found.partial) {
    holding.standing = Standing::Damaged;
    holding.problem = found.problem;
  }
  for (const std::string& name : found.files) {
    holding.files.push_back({name, folder.path / name});
  }
  return holding;
}

void add_surveyed(const Inventory& inventory, const Convention& convention, Holdings& holdings) {
  layouts::Survey survey = layouts::survey_as(convention.layout, inventory.folder());
  const auto is_claimed = [&](const std::string& name) {
    return !std::binary_search(inventory.foreign().begin(), inventory.foreign().end(), name);
  };
  for (auto* list : {&survey.strays, &survey.checkpoints}) {
    for (layouts::Found& found : *list) {
      std::erase_if(found.files, is_claimed);
      if (found.files.empty()) {
        continue;
      }
      const auto score = survey.metric ? found.metrics.find(*survey.metric) : found.metrics.end();
      if (convention.ranking && score != found.metrics.end()) {
        found.metrics[convention.ranking->metric] = score->second;
      }
      holdings.checkpoints.push_back(holding_of(inventory.folder(), found));
    }
  }
  if (inventory.head() == nullptr) {
    holdings.mode = survey.mode;
  }
}

}  // namespace

Holdings list_holdings(const Inventory& inventory, const Convention& convention) {
  Holdings holdings;
  for (const Entry& entry : inventory.entries()) {
    holdings.checkpoints.push_back(holding_of(inventory.folder(), entry));
  }
  // By the newest save's own rules, since a writer replaces the settings as it opens the folder.
  if (const Entry* head = inventory.head()) {
    for (const KeepRule& rule : head->record.rules) {
      if (const auto* best = std::get_if<Best>(&rule); best != nullptr && !holdings.mode) {
        holdings.mode = best->mode;
      }
    }
  }
  if (!convention.layout.empty() &&
      !layouts::checkpoint_files(inventory.folder(), inventory.foreign()).empty()) {
    add_surveyed(inventory, convention, holdings);
  }
  return holdings;
}

}  // namespace waypost
