// RunView: looking at a run, and the changes that anyone may make beside its writer.
#include "catalog/recovery.hpp"
#include "catalog/retention/retirer.hpp"
#include "catalog/selection.hpp"
#include "catalog/state/pins.hpp"
#include "foreign/conventions.hpp"
#include "run/drill/job.hpp"
#include "run/rewinding.hpp"

namespace waypost {
namespace {

std::optional<Checkpoint> describe(const Inventory& inventory, const Entry* entry) {
  return entry == nullptr ? std::nullopt : std::optional(to_checkpoint(inventory.folder(), *entry));
}

auto chooser_of(const Selector& selector) {
  return [&](const Inventory& inventory) {
    return to_checkpoint(inventory.folder(), choose_usable(inventory, selector));
  };
}

Checkpoint set_pinned(detail::Viewer& viewer, const Selector& selector, bool pinned) {
  if (drill::is_read_only(viewer.folder().path)) {
    return viewer.look(chooser_of(selector));
  }
  return viewer.with_chosen(
      MetadataLock::Purpose::Change, chooser_of(selector),
      [&](const MetadataLock& lock, const Inventory& inventory, Checkpoint chosen) {
        sync_commit_in_place(lock, inventory);
        write_pin(lock, chosen.commit, pinned);
        chosen.pinned = pinned;
        return chosen;
      });
}

// Unlike the other calls, a report may be about a checkpoint that is only in the history.
Checkpoint choose_reported(const detail::Viewer& viewer, const Inventory& inventory,
                           const Selector& selector) {
  const auto* step = std::get_if<std::int64_t>(&selector);
  const auto path = named_path(selector);
  const Lineage lineage = inventory.lineage();
  const auto preference = [&](const Checkpoint& each) {
    return std::tuple(viewer.holds(each.commit), !lineage.abandons(each.commit), each.commit);
  };
  std::optional<Checkpoint> chosen;
  for (Checkpoint& each : step != nullptr ? inventory.history_at(*step)
                          : path && entry_for(inventory, *path) == nullptr
                              ? inventory.history_named(path->filename())
                              : std::vector<Checkpoint>()) {
    if ((step != nullptr || each.path == path) &&
        (!chosen || preference(each) > preference(*chosen))) {
      chosen = std::move(each);
    }
  }
  return chosen ? *chosen : chooser_of(selector)(inventory);
}

}  // namespace

RunView::RunView(std::shared_ptr<detail::Viewer> viewer) : viewer_(std::move(viewer)) {}

const Path& RunView::path() const { return viewer_->folder().path; }

std::vector<Checkpoint> RunView::checkpoints() const {
  return viewer_->look_or(&ForeignView::checkpoints, [](const Inventory& inventory) {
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
  return viewer_->look_or(&ForeignView::history,
                          [](const Inventory& inventory) { return inventory.history(); });
}

std::optional<Checkpoint> RunView::latest() const {
  return viewer_->look_or(&ForeignView::latest, [](const Inventory& inventory) {
    return describe(inventory, inventory.latest());
  });
}

std::optional<Checkpoint> RunView::best() const {
  return viewer_->look_or(&ForeignView::best, [&](const Inventory& inventory) {
    viewer_->warn_of_damaged_bookkeeping();
    viewer_->warn_of_diverged_best();
    return describe(inventory, inventory.best());
  });
}

std::optional<Checkpoint> RunView::worst() const {
  return viewer_->look_or(&ForeignView::worst, [&](const Inventory& inventory) {
    viewer_->warn_of_damaged_bookkeeping();
    const auto ranked = inventory.ranked();
    return describe(inventory, ranked.empty() ? nullptr : ranked.back());
  });
}

std::optional<Best> RunView::ranking() const {
  return viewer_->look_or(&ForeignView::ranking,
                          [](const Inventory& inventory) { return inventory.ranking_rule(); });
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
  if (drill::is_read_only(path())) {
    return viewer_->look(choose);
  }
  return viewer_->with_chosen(
      MetadataLock::Purpose::Change, choose,
      [&](const MetadataLock& lock, Inventory& inventory, Checkpoint chosen) {
        Event event{Event::Type::Reported, {}};
        event.record.run_id = inventory.settings().run_id;
        event.record.commit = chosen.commit;
        event.record.metrics = metrics;
        inventory.journal().append(lock, event);
        inventory.journal().sync(lock);
        inventory.refresh();
        if (const Folder& folder = inventory.folder(); folder.mount().is_shared) {
          // A save whose rename was not answered may have a name that nobody has synced.
          folder.fs.sync_directory(folder.path);
        }
        Retirer(inventory).move_links(lock);
        for (const auto& [name, value] : metrics) {
          chosen.metrics[name] = value;
        }
        return chosen;
      });
}

Checkpoint RunView::rewind(const Selector& checkpoint) const {
  return rewind_run(*viewer_, checkpoint, Rewinder::Anyone);
}

std::vector<Checkpoint> RunView::prune(const std::vector<KeepRule>& keep, bool dry_run) const {
  // The view's own inventory must go on answering meanwhile, and keeps to the run's rules.
  Inventory inventory(Folder{viewer_->folder().fs, path()}, is_governed_by);
  inventory.rescan();
  require_own_checkpoints(inventory);
  const Pruning pruning = prune_any_folder(inventory, dry_run || drill::is_read_only(path()), keep);
  if (pruning.absent_metric) {
    warn(absent_metric_text(inventory.folder(), *pruning.absent_metric));
  }
  std::vector<Checkpoint> changed;
  for (const auto* entries : {&pruning.removed, &pruning.slimmed}) {
    for (const Entry& entry : *entries) {
      changed.push_back(to_checkpoint(inventory.folder(), entry));
    }
  }
  std::ranges::sort(changed, {}, &Checkpoint::commit);
  return changed;
}

Hold RunView::hold(const Selector& checkpoint) const {
  return viewer_->with_chosen(
      MetadataLock::Purpose::Hold, chooser_of(checkpoint),
      [&](const MetadataLock& lock, const Inventory& /*inventory*/, Checkpoint chosen) {
        return viewer_->hold(lock, std::move(chosen));
      });
}

Follower RunView::follow(std::optional<Seconds> timeout) const {
  viewer_->check_followable();
  return {viewer_, timeout};
}

RunView open(const Path& path) {
  const Path folder = drill::folder_to_view(path);
  return RunView(std::make_shared<detail::Viewer>(existing_folder(real_file_system(), folder),
                                                  detail::Viewer::Sight::All));
}

}  // namespace waypost
