#include "run/viewer.hpp"

#include <algorithm>

#include "catalog/divergence.hpp"
#include "catalog/selection.hpp"
#include "foreign/conventions.hpp"

namespace waypost::detail {

Viewer::Viewer(Folder folder, Sight sight)
    : sight_(sight), inventory_(std::move(folder), is_governed_by) {}

Hold Viewer::hold(const MetadataLock& lock, Checkpoint checkpoint) {
  auto held = std::make_shared<Held>(Held{checkpoint.commit, lock.take_hold(checkpoint.commit)});
  if (!held->lock) {
    warn_once_(compose(
        "this process can neither write in {} nor take a lock that reaches its writer, so a "
        "held checkpoint can still be retired; pin it where the folder can be written",
        quote_path(folder().path)));
  }
  std::erase_if(holds_, [](const auto& each) { return each.expired(); });
  holds_.push_back(held);
  return {std::move(checkpoint), std::move(held)};
}

bool Viewer::holds(std::uint64_t commit) const {
  return std::any_of(holds_.begin(), holds_.end(), [&](const auto& each) {
    const auto held = each.lock();
    return held && held->commit == commit;
  });
}

void Viewer::warn_if_seen_late(const MetadataLock& lock) {
  if (lock.may_miss_changes()) {
    warn_once_(compose(
        "the mount of {} can hide a pin, hold or report from other machines for minutes, in which "
        "the checkpoint may be retired; use a network file system, on which all users may write "
        "there",
        quote_path(folder().path)));
  }
}

void Viewer::warn_of_diverged_best() {
  const Entry* best = inventory_.best();
  if (best == nullptr) {
    return;
  }
  if (best->record.has_diverged()) {
    warn_once_(no_good_checkpoint_text(folder().path / best->name, best->record));
  } else if (const std::string lines = diverged_before(inventory_, Which::Best, *best);
             !lines.empty()) {
    warn_once_(compose("the best in {} is step {}, passing over checkpoints that have diverged:{}",
                       quote_path(folder().path), best->record.step, lines));
  }
}

void Viewer::warn_of_damaged_bookkeeping() {
  for (const BookkeepingDamage& damage : inventory_.bookkeeping_damage()) {
    warn_once_(damage.text());
  }
}

}  // namespace waypost::detail
