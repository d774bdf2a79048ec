#include "run/rewinding.hpp"

#include "catalog/lineage.hpp"
#include "catalog/recovery.hpp"
#include "catalog/retention/retirer.hpp"
#include "catalog/selection.hpp"
#include "catalog/state/occupants.hpp"
#include "catalog/state/writer_lock.hpp"
#include "foreign/unsealed.hpp"
#include "run/drill/job.hpp"

namespace waypost {
namespace {

void refuse_unless_resumable(const Inventory& inventory, const Entry& entry, Rewinder rewinder) {
  const Folder& folder = inventory.folder();
  if (const std::string& layout = inventory.settings().convention.layout;
      !layout.empty() && layout != kTrainerLayout) {
    fail<UsageError>(
        "the program that saves to {} chooses its own checkpoint, so give it that one's name",
        quote_path(folder.path));
  }
  if (entry.record.is_slim()) {
    fail<UsageError>(
        "step {} is slim, so it cannot be resumed exactly; rewind to a whole checkpoint, or {}",
        entry.record.step,
        inventory.settings().convention.layout == kTrainerLayout
            ? "load its weights with from_pretrained"
            : compose("resume that step with only=[{}]", quote_some(entry.record.slim)));
  }
  if (rewinder == Rewinder::Anyone && observe_writer(folder) == WriterState::Alive &&
      !is_writer_this_process(folder)) {
    fail<BusyError>(
        "another process has {} open, and its next save would undo a rewind. Stop that job first",
        quote_path(folder.path));
  }
}

}  // namespace

Checkpoint rewind_run(detail::Viewer& viewer, const Selector& checkpoint, Rewinder rewinder) {
  const auto choose = [&](const Inventory& inventory) {
    return choose_usable(inventory, checkpoint);
  };
  if (drill::is_read_only(viewer.folder().path)) {
    return to_checkpoint(viewer.folder(), viewer.look(choose));
  }
  return viewer.with_chosen(
      MetadataLock::Purpose::Change, choose,
      [&](const MetadataLock& lock, Inventory& inventory, const Entry& entry) {
        refuse_unless_resumable(inventory, entry, rewinder);
        sync_commit_in_place(lock, inventory);
        rewind_to(lock, inventory, entry);
        Retirer(inventory).move_links(lock);
        return to_checkpoint(viewer.folder(), entry);
      });
}

}  // namespace waypost
