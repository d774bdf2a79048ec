// Makes checkpoints slim on a thread of its own, so that no save waits for that.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "catalog/retention/slimmer.hpp"
#include "run/save/outcome.hpp"

namespace waypost {

// Safe from any thread. A rewrite that fails gives a warning, and leaves the checkpoint whole.
class BackgroundSlimmer {
 public:
  // `folder` is the writer's. A rewrite is given up once `must_stop` is true.
  BackgroundSlimmer(const Folder& folder, const Settings& settings, std::function<bool()> must_stop)
      : inventory_(folder, nullptr, settings),
        slimmer_(inventory_, {}),
        must_stop_(std::move(must_stop)) {}
  BackgroundSlimmer(const BackgroundSlimmer&) = delete;
  BackgroundSlimmer& operator=(const BackgroundSlimmer&) = delete;
  // Gives up what is not done.
  ~BackgroundSlimmer();

  // These take the place of all that have not been started.
  void ask(std::vector<Slimming> slimmings);
  // The entries that have been made slim since the last call.
  std::vector<Entry> take_results();
  // Waits for all that was asked. What is not done after the timeout is given up.
  void finish(std::optional<Seconds> timeout = {});

 private:
  void work();
  std::optional<Entry> attempt(const Slimming& slimming);

  Inventory inventory_;  // These three belong to the thread.
  Slimmer slimmer_;
  OnceWarner warn_once_;
  const std::function<bool()> must_stop_;
  std::atomic<bool> is_cancelled_ = false;

  std::mutex mutex_;  // For the rest.
  std::deque<Slimming> queue_;
  std::vector<Entry> results_;
  std::shared_ptr<detail::Outcome> outcome_;  // While there is work. An exit waits for it.
  std::thread thread_;
};

}  // namespace waypost
