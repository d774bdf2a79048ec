// Following a run: going through its checkpoints as they are committed.
#include <algorithm>
#include <thread>

#include "run/viewer.hpp"

namespace waypost {
namespace {

using Clock = std::chrono::steady_clock;

void sleep_interruptibly(Seconds duration) {
  const auto start = Clock::now();
  for (Seconds left = duration; left.count() > 0; left = duration - (Clock::now() - start)) {
    std::this_thread::sleep_for(std::min<Seconds>(left, kPollInterval));
    poll_interrupt();
  }
}

}  // namespace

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
    if (shown == reached || !folder.stat(folder.state())) {
      return;
    }
    try {
      const MetadataLock lock(folder);
      place.reset();
      place = lock.take_place(reached);
    } catch (const IoError& error) {
      if (!means_read_only(
              error)) {  // A follower that cannot write cannot report, so none waits for it.
        throw;
      }
    }
    shown = reached;
  }

  void try_to_advance() {
    if (viewer->look([&](const Inventory& inventory) { return find_next(inventory) != nullptr; })) {
      // A writer takes this lock between two commits, so the second look cannot see one and miss
      // the one before.
      const MetadataLock lock(viewer->folder(), MetadataLock::Purpose::Hold);
      viewer->look([&](const Inventory& inventory) {
        if (const Entry* entry = find_next(inventory)) {
          hold = viewer->hold(lock, to_checkpoint(lock.folder(), *entry));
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
