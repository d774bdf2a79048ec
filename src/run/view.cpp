#include <algorithm>
#include <cerrno>

#include "catalog/retention/retirer.hpp"
#include "catalog/selection.hpp"
#include "catalog/state/locks.hpp"
#include "catalog/state/pins.hpp"
#include "io/durable.hpp"
#include "run/viewer.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

std::optional<Checkpoint> describe(const Inventory& inventory, const Entry* entry) {
  return entry == nullptr ? std::nullopt : std::optional(to_checkpoint(inventory.folder(), *entry));
}

void warn_if_ranking_is_in_doubt(const Inventory& inventory) {
  for (const BookkeepingDamage& damage : inventory.bookkeeping_damage()) {
    warn(damage.text());
  }
}

// The short lock, for a change to the checkpoint that `choose` finds or throws about.
template <class Choose>
std::unique_ptr<FileLock> lock_to_change(detail::Viewer& viewer, const Choose& choose) {
  const Folder& folder = viewer.folder();
  viewer.look(choose);  // A folder that is no run gets no state of ours, and the slow scan no lock.
  make_directories(folder.fs, folder.state());
  return take_short_lock(folder);
}

Checkpoint set_pinned(detail::Viewer& viewer, const Selector& selector, bool pinned) {
  const auto choose = [&](const Inventory& inventory) {
    return to_checkpoint(inventory.folder(), choose_sound(inventory, selector));
  };
  const auto lock = lock_to_change(viewer, choose);
  Checkpoint checkpoint = viewer.look(choose);
  write_pin(viewer.folder(), checkpoint.commit, pinned);
  checkpoint.pinned = pinned;
  return checkpoint;
}

// Unlike the other calls, a report may be about a checkpoint that is only in the history.
Checkpoint choose_reported(const detail::Viewer& viewer, const Inventory& inventory,
                           const Selector& selector) {
  const auto* step = std::get_if<std::int64_t>(&selector);
  const auto path = named_path(selector);
  const Entry* head = inventory.head();
  const auto preference = [&](const Checkpoint& each) {
    const bool abandoned = head != nullptr && head->record.lineage.abandons(each.commit);
    return std::tuple(viewer.holds(each.commit), !abandoned, each.commit);
  };
  std::optional<Checkpoint> chosen;
  if (step != nullptr || (path && entry_for(inventory, *path) == nullptr)) {
    for (Checkpoint& each : inventory.history()) {
      if ((step != nullptr ? each.step == *step : each.path == path) &&
          (!chosen || preference(each) > preference(*chosen))) {
        chosen = std::move(each);
      }
    }
  }
  return chosen ? *chosen : to_checkpoint(inventory.folder(), choose_sound(inventory, selector));
}

}  // namespace

const Entry& choose_sound(const Inventory& inventory, const Selector& selector) {
  const auto entries = candidates(inventory, selector);
  const auto sound = std::find_if(entries.begin(), entries.end(), std::mem_fn(&Entry::is_usable));
  if (sound == entries.end()) {
    fail<UsageError>("the run {} has no such checkpoint that is sound",
                     quote_path(inventory.folder().path));
  }
  return **sound;
}

RunView::RunView(std::shared_ptr<detail::Viewer> viewer) : viewer_(std::move(viewer)) {}

const Path& RunView::path() const { return viewer_->folder().path; }

std::vector<Checkpoint> RunView::checkpoints() const {
  return viewer_->look([](const Inventory& inventory) {
    std::vector<Checkpoint> checkpoints;
    for (const Entry& entry : inventory.entries()) {
      if (entry.is_usable()) {
        checkpoints.push_back(to_checkpoint(inventory.folder(), entry));
      }
    }
    return checkpoints;
  });
}

std::vector<Checkpoint> RunView::history() const {
  return viewer_->look([](const Inventory& inventory) { return inventory.history(); });
}

std::optional<Checkpoint> RunView::latest() const {
  return viewer_->look(
      [](const Inventory& inventory) { return describe(inventory, inventory.latest()); });
}

std::optional<Checkpoint> RunView::best() const {
  return viewer_->look([](const Inventory& inventory) {
    warn_if_ranking_is_in_doubt(inventory);
    return describe(inventory, inventory.best());
  });
}

std::optional<Checkpoint> RunView::worst() const {
  return viewer_->look([](const Inventory& inventory) {
    const auto ranked = inventory.ranked();
    return describe(inventory, ranked.empty() ? nullptr : ranked.back());
  });
}

std::optional<Best> RunView::ranking() const {
  return viewer_->look([](const Inventory& inventory) { return inventory.ranking_rule(); });
}

Checkpoint RunView::pin(const Selector& checkpoint) const {
  return set_pinned(*viewer_, checkpoint, true);
}

Checkpoint RunView::unpin(const Selector& checkpoint) const {
  return set_pinned(*viewer_, checkpoint, false);
}

Checkpoint RunView::report(const Selector& checkpoint, const Metrics& metrics) const {
  if (metrics.empty()) {
    throw UsageError("there are no metrics to report; pass some, such as {'val_loss': 0.3}");
  }
  const auto choose = [&](const Inventory& inventory) {
    return choose_reported(*viewer_, inventory, checkpoint);
  };
  const auto lock = lock_to_change(*viewer_, choose);
  return viewer_->look([&](Inventory& inventory) {
    Checkpoint chosen = choose(inventory);
    Retirer(inventory).report(chosen.commit, metrics);
    for (const auto& [name, value] : metrics) {
      chosen.metrics[name] = value;
    }
    return chosen;
  });
}

RunView open(const Path& path) {
  return RunView(std::make_shared<detail::Viewer>(existing_folder(real_file_system(), path)));
}

}  // namespace waypost
