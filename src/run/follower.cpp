// FolderCheckpoint checkpoints, and following a run.
#include <algorithm>
#include <thread>

#include "catalog/state/locks.hpp"
#include "io/durable.hpp"
#include "run/viewer.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using Clock = std::chrono::steady_clock;

std::unique_ptr<FileLock> lock_to_hold(const Folder& folder) {
  return unless_read_only([&] {
    make_directories(folder.fs, folder.state());
    return take_short_lock(folder, LockMode::Shared);
  });
}

void sleep_interruptibly(Seconds duration) {
  const auto start = Clock::now();
  for (Seconds left = duration; left.count() > 0; left = duration - (Clock::now() - start)) {
    std::this_thread::sleep_for(std::min<Seconds>(left, kPollInterval));
    poll_interrupt();
  }
}

}  // namespace

Hold detail::Viewer::hold(const Entry& entry, bool locks_work) {
  auto held = std::make_shared<Held>(
      Held{entry.record.commit, locks_work ? take_hold(folder(), entry.record.commit) : nullptr});
  if (!held->lock && !std::exchange(warned_of_locks_, true)) {
    warn(
        compose("no file lock can be taken in {}, so a held checkpoint can still be retired; "
                "pin it instead",
                quote_path(folder().path)));
  }
  std::erase_if(holds_, [](const auto& each) { return each.expired(); });
  holds_.push_back(held);
  return {to_checkpoint(folder(), entry), std::move(held)};
}

bool detail::Viewer::holds(std::uint64_t commit) const {
  return std::any_of(holds_.begin(), holds_.end(), [&](const auto& each) {
    const auto held = each.lock();
    return held && held->commit == commit;
  });
}

Hold RunView::hold(const Selector& checkpoint) const {
  // A folder that is no run gets no state of ours, and the slow first scan no lock.
  viewer_->look([&](const Inventory& inventory) { choose_sound(inventory, checkpoint); });
  const auto lock = lock_to_hold(viewer_->folder());
  return viewer_->look([&](const Inventory& inventory) {
    return viewer_->hold(choose_sound(inventory, checkpoint), lock != nullptr);
  });
}

Follower RunView::follow(std::optional<Seconds> timeout) const { return {viewer_, timeout}; }

struct Follower::State {
  std::shared_ptr<detail::Viewer> viewer;
  std::optional<Seconds> timeout;
  std::string run_id{};
  std::uint64_t reached = 0;
  std::optional<std::uint64_t> shown{};  // What `place` tells those who retire.
  std::unique_ptr<FileLock> place{};
  std::optional<Hold> hold{};

  const Entry* find_next(const Inventory& inventory) const {
    // A folder that was emptied for a new run counts from 1 again.
    const std::uint64_t after = inventory.settings().run_id == run_id ? reached : 0;
    const auto& entries = inventory.entries();
    const auto found = std::find_if(entries.begin(), entries.end(), [&](const Entry& entry) {
      return entry.is_usable() && entry.record.commit > after;
    });
    return found == entries.end() ? nullptr : &*found;
  }

  void show_place() {
    const Folder& folder = viewer->folder();
    if (shown == reached || !folder.fs.stat(folder.state(), Follow::Yes)) {
      return;
    }
    // One that cannot write cannot report either, so nothing need wait for it.
    place = unless_read_only([&] {
      const auto lock = take_short_lock(folder);
      place.reset();
      sweep_places(folder);
      return take_place(folder, reached);
    });
    shown = reached;
  }

  void try_to_advance() {
    if (viewer->look([&](const Inventory& inventory) { return find_next(inventory) != nullptr; })) {
      // A writer takes this lock between two commits, so the second look cannot see one and miss
      // the one before.
      const auto lock = lock_to_hold(viewer->folder());
      viewer->look([&](const Inventory& inventory) {
        if (const Entry* entry = find_next(inventory)) {
          hold = viewer->hold(*entry, lock != nullptr);
          run_id = entry->record.run_id;
          reached = entry->record.commit;
        }
      });
    }
    show_place();
  }
};

Follower::Follower(std::shared_ptr<detail::Viewer> viewer, std::optional<Seconds> timeout)
    : state_(std::make_unique<State>(State{std::move(viewer), timeout})) {
  state_->show_place();
}

Follower::Follower(Follower&&) noexcept = default;
Follower& Follower::operator=(Follower&&) noexcept = default;
Follower::~Follower() = default;

void Follower::close() { state_.reset(); }

// It polls, because no change notice crosses a network file system.
std::optional<Checkpoint> Follower::next() {
  const auto start = Clock::now();
  while (state_) {
    const auto before = Clock::now();
    state_->hold.reset();
    state_->try_to_advance();
    if (state_->hold) {
      return state_->hold->checkpoint();
    }
    // A folder that is slow to scan is scanned less often.
    Seconds pause = std::clamp<Seconds>(10 * (Clock::now() - before), Seconds(0.1), Seconds(5));
    if (state_->timeout) {
      if (before - start >= *state_->timeout) {
        close();
        break;
      }
      pause = std::min<Seconds>(pause, *state_->timeout - (Clock::now() - start));
    }
    sleep_interruptibly(pause);
  }
  return std::nullopt;
}

}  // namespace waypost
