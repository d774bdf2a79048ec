// A run's writer, without the tracked objects, which each language keeps for itself.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <set>

#include "catalog/catalog.hpp"
#include "format/reader.hpp"
#include "format/torch_writer.hpp"
#include "run/position.hpp"
#include "run/stop_signals.hpp"
#include "run/turn.hpp"
#include "run/viewer.hpp"
#include "run/writer.hpp"
#include "waypost/run.hpp"

namespace waypost {

// Throws UsageError unless `name` may be a top-level entry beside those in `taken`.
void check_entry_name(const std::string& name, const std::set<std::string>& taken);

// Members mean what those of Run do. They are safe from any thread; in a forked child they throw.
class Engine {
 public:
  // Applies a checkpoint to the caller's objects. A DamagedFile from it moves on to the next
  // candidate, so it must read all that it needs before it changes anything.
  using Restore = std::function<void(Reader&)>;

  // Closes any earlier Engine of this process on the same folder.
  static std::shared_ptr<Engine> open(FileSystem& fs, const Path& path, const RunOptions& options);

  Engine(FileSystem& fs, const Path& path, const RunOptions& options);

  RunView view() const { return RunView(viewer_); }

  // Throws what `save` would for this step, so that a caller need not take a snapshot first.
  void check_save(std::int64_t step);
  // The root of `document` is a Dict, to which the step and the metrics are added.
  Pending<Checkpoint> save(std::int64_t step, const Metrics& metrics, const Document& document,
                           Feeder* feeder, bool pin, bool wait,
                           std::shared_ptr<LateCopy> late = nullptr);
  std::optional<Checkpoint> resume(const Selector& source, const Restore& restore);

  bool due(std::int64_t step, bool last);
  bool stopping() const { return stopping_; }
  std::int64_t step() const { return step_; }
  bool is_best(const Metrics& metrics);
  // Gets staging memory ready for a state of about this size.
  void expect_state(std::uint64_t size_bytes);

  // Later saves get a suffix in place of these names, which are taken elsewhere.
  void avoid_names(std::set<std::string> names);
  // Waits for the saves, and leaves a failure for `wait` or `close` to throw.
  void drain(std::optional<Seconds> timeout);
  // Waits, and retires what a hold kept the last save from retiring.
  void tidy();

  void wait(std::optional<Seconds> timeout);
  void close(std::optional<Seconds> timeout);

 private:
  std::unique_lock<Turn> enter();
  void shut(std::optional<Seconds> timeout);
  std::optional<std::string> name_in_place_of(const std::string& plain);
  void warn_of_missing_metrics(const Metrics& metrics);
  std::optional<Checkpoint> resume_own(const Selector& source, const Restore& restore);
  Checkpoint resume_file(const Path& path, const Restore& restore);

  const int pid_;
  const RunOptions options_;
  const std::shared_ptr<detail::Viewer> viewer_;
  Turn turn_;
  std::optional<Catalog> catalog_;  // Empty once closed. The writer's, until it has drained.
  std::optional<StopSignals> signals_;
  Position position_;
  std::atomic<std::int64_t> step_ = 0;
  std::atomic<bool> stopping_ = false;
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
  std::set<std::string> missing_metrics_;
  std::set<std::string> avoided_names_;
  struct Unfinished {
    std::uint64_t commit;
    Metrics metrics;
    std::shared_ptr<detail::Outcome> outcome;
  };
  std::vector<Unfinished> unfinished_;
  Writer writer_;  // Last, so that it drains before the catalog goes.
};

}  // namespace waypost
