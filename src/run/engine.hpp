// An open run, without the tracked objects, which each language keeps for itself.
#pragma once

#include <atomic>
#include <memory>
#include <set>

#include "format/nan_search.hpp"
#include "format/torch/writer.hpp"
#include "io/interruptible_mutex.hpp"
#include "run/cost.hpp"
#include "run/resuming.hpp"
#include "run/save/background_slimmer.hpp"
#include "run/save/writer.hpp"
#include "run/schedule.hpp"
#include "run/viewer.hpp"

namespace waypost {

// Throws UsageError unless `name` may be a top-level entry beside those in `taken`.
void check_entry_name(const std::string& name, const std::set<std::string>& taken);

// Members mean what those of Run do. They are safe from any thread; in a forked child they throw.
// In a job that `waypost drill` has started, they behave as run/drill/job.hpp says.
class Engine {
 public:
  using Lock = std::unique_lock<InterruptibleMutex>;

  // Closes any earlier Engine of this process on the same folder. Of several ranks, only rank 0
  // `is_writer`, and only a writer can begin a save or resume.
  static std::shared_ptr<Engine> open(FileSystem& fs, const Path& path, const RunOptions& options,
                                      bool is_writer = true);

  Engine(FileSystem& fs, const Path& path, const RunOptions& options, bool is_writer = true);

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

  // No save is taken after this until a resume.
  Checkpoint rewind(const Selector& checkpoint);

  bool due(std::int64_t step, bool last) { return is_called_for(step, last) || is_affordable(); }
  // The two reasons for which a save is due. Of several ranks, any may call for a save, but all
  // must be able to afford one.
  bool is_called_for(std::int64_t step, bool last);
  bool is_affordable();
  // Each language tells it how long `save` and `wait` have blocked.
  CostMeter& meter() { return meter_; }
  bool stopping() const { return schedule_.stopping(); }
  std::int64_t step() const { return step_; }
  bool is_best(const Metrics& metrics);
  // Gets staging memory ready for a state of about this size. Returns it, or null.
  std::shared_ptr<Buffer> expect_state(std::uint64_t size_bytes);

  // Later saves get a suffix in place of these names, which are taken elsewhere.
  void avoid_names(std::set<std::string> names);
  // Waits for the saves, and leaves a failure for `wait` or `close` to throw.
  void drain(std::optional<Seconds> timeout);
  // Waits for the checkpoints that are being made slim. What outlasts the timeout is given up.
  void finish_slimming(std::optional<Seconds> timeout);
  // Waits, and retires or makes slim what a hold kept the last save from changing. Returns whether
  // the rules make any checkpoint slim.
  bool apply_retention(std::optional<Seconds> timeout);

  void wait(std::optional<Seconds> timeout);
  void close(std::optional<Seconds> timeout);

  // The steps of a save, for a Rank, which takes them together with other processes.
  Lock enter();
  std::shared_ptr<Transaction> begin(const Lock& lock, std::int64_t step, const Metrics& metrics,
                                     bool pin, Shape shape);
  std::shared_ptr<detail::Outcome> submit(const Lock& lock, const Record& record, SaveJob job,
                                          Feeder* feeder, bool wait);
  // These three are for inside a submitted job, in this order. The second may be left out.
  // `commit` is durable on return. `record_commit` updates the history and the links, which is
  // quick. `retire` does that too, and applies the keep rules, for which it may read every byte of
  // older checkpoints. A job that is asked to stop leaves that reading to the next one.
  Checkpoint commit(Transaction& transaction) { return catalog().commit(transaction); }
  void record_commit();
  void retire();

  // For inside a job, before `commit`. `with_nan` has the findings of every rank, and `own` is this
  // rank's search.
  void judge_divergence(Transaction& transaction, std::span<const std::string> with_nan,
                        const NanSearch& own);
  // For inside a job that is about to commit what release 0.1 would misread.
  void raise_version() { catalog().inventory().journal().raise_version(MetadataLock(folder())); }

  // For inside a job, or while none is under way. Gives a full disk the command that makes room.
  IoError with_remedy(const IoError& error, std::uint64_t size_bytes);

  const Position& position(const Lock& /*lock*/) const { return position_; }
  // Goes where another process has resumed.
  void move_to(const Lock& lock, std::int64_t step, Lineage lineage);
  // Takes on a signal to stop that another process has had.
  void stop() { schedule_.stop(); }

 private:
  struct Unfinished {
    std::uint64_t commit;
    Metrics metrics;
    std::shared_ptr<detail::Outcome> outcome;
  };

  Catalog& catalog();
  SaveJob metered(SaveJob job);
  void apply_rules();
  void take_in_slim_entries();
  void check_room();
  void prepare_to_resume();
  void note_new_position(const Lock& lock);
  void shut(std::optional<Seconds> timeout);

  const int pid_;
  const std::string filename_;
  InterruptibleMutex mutex_;
  bool closed_ = false;
  std::optional<Catalog> catalog_;  // The background thread uses it until `writer_` has drained.
  const std::shared_ptr<detail::Viewer> viewer_;
  Schedule schedule_;
  const std::optional<Overhead> overhead_;
  CostMeter meter_;
  std::optional<BackgroundSlimmer> slimmer_;  // Only under rules that make checkpoints slim.
  std::uint64_t forecast_for_bytes_ = 0;      // The size of checkpoint for which there was room.
  Position position_;
  std::atomic<std::int64_t> step_ = 0;
  OnceWarner warn_once_;
  OnceWarner warn_once_in_job_;
  std::vector<Unfinished> unfinished_;
  Writer writer_;  // It comes last, so that it drains before the catalog goes.
};

}  // namespace waypost
