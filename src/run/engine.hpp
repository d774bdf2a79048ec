// A run's writer, without the tracked objects, which each language keeps for itself.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <set>

#include "catalog/catalog.hpp"
#include "catalog/lineage.hpp"
#include "format/reader.hpp"
#include "format/torch/writer.hpp"
#include "io/interruptible_mutex.hpp"
#include "run/distributed/rank_commit.hpp"
#include "run/save/writer.hpp"
#include "run/stop_signals.hpp"
#include "run/viewer.hpp"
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
  // The same for a caller who opens the checkpoint itself, and may read only part of it.
  using Visit = std::function<void(const Path&)>;

  // Closes any earlier Engine of this process on the same folder.
  // In a team, only rank 0 is the folder's writer, and only it can `resume` or `begin_together`.
  static std::shared_ptr<Engine> open(FileSystem& fs, const Path& path, const RunOptions& options,
                                      const Team& team = {});

  Engine(FileSystem& fs, const Path& path, const RunOptions& options, const Team& team = {});

  const Folder& folder() const { return viewer_->folder(); }
  RunView view() const { return RunView(viewer_); }

  // Throws what `save` would for this step, so that a caller need not take a snapshot first.
  void check_save(std::int64_t step);
  // The root of `document` is a Dict, to which the step and the metrics are added.
  Pending<Checkpoint> save(std::int64_t step, const Metrics& metrics, const Document& document,
                           Feeder* feeder, bool pin, bool wait,
                           std::shared_ptr<LateCopy> late = nullptr);
  std::optional<Checkpoint> resume(const Selector& source, const Restore& restore);
  std::optional<Checkpoint> resume_by_path(const Selector& source, const Visit& visit);

  // For a team. The caller carries the text that rank 0 gets from one member of each pair to the
  // other member: on every rank for a save, and otherwise on the other ranks.
  std::string invite();
  void join(const std::string& invitation);
  std::string begin_together(std::int64_t step, const Metrics& metrics, bool pin);
  Pending<Checkpoint> save_share(std::string_view ticket, const RankShare& share, Feeder* feeder,
                                 bool wait);
  std::string standing();
  void follow(std::string_view standing);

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
  std::unique_lock<InterruptibleMutex> enter();
  Catalog& catalog();
  std::shared_ptr<Transaction> begin(std::int64_t step, const Metrics& metrics, bool pin,
                                     Shape shape);
  std::shared_ptr<detail::Outcome> submit(const Record& record, SaveJob job, Feeder* feeder,
                                          bool wait);
  void shut(std::optional<Seconds> timeout);
  void warn_of_missing_metrics(const Metrics& metrics);
  std::optional<Checkpoint> resume_with(const Selector& source, const Restore* restore,
                                        const Visit& visit);
  std::optional<Checkpoint> resume_own(const Selector& source, const Visit& visit);
  std::string attempt(const Entry& entry, const Visit& visit);
  Checkpoint resume_file(const Path& path, const Restore& restore);
  Checkpoint resume_named(const Path& link, const Visit& visit);

  const int pid_;
  const RunOptions options_;
  const Team team_;
  InterruptibleMutex turn_;
  std::optional<Catalog> catalog_;  // Empty once closed. The writer's, until it has drained.
  const std::shared_ptr<detail::Viewer> viewer_;
  std::optional<StopSignals> signals_;  // Empty once closed, on every rank.
  std::shared_ptr<Transaction> begun_;  // From `begin_together` until `save_share`.
  Position position_;
  std::atomic<std::int64_t> step_ = 0;
  std::atomic<bool> stopping_ = false;
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
  std::set<std::string> missing_metrics_;
  struct Unfinished {
    std::uint64_t commit;
    Metrics metrics;
    std::shared_ptr<detail::Outcome> outcome;
  };
  std::vector<Unfinished> unfinished_;
  Writer writer_;  // Last, so that it drains before the catalog goes.
};

}  // namespace waypost
