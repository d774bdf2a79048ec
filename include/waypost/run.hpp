// A folder of checkpoints: saving, keeping and resuming.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "waypost/checkpoint.hpp"
#include "waypost/keep.hpp"
#include "waypost/pending.hpp"
#include "waypost/value.hpp"

namespace waypost {

namespace detail {
class Viewer;
struct Held;
}  // namespace detail

enum class Which : std::uint8_t { Latest, Best };

// Picks a checkpoint: by rank, by step, by path, or as described.
using Selector = std::variant<Which, std::int64_t, Path, Checkpoint>;

// Keeps a checkpoint from being retired until this is destroyed, or its process dies.
class Hold {
 public:
  Hold(Checkpoint checkpoint, std::shared_ptr<detail::Held> held)
      : checkpoint_(std::move(checkpoint)), held_(std::move(held)) {}

  const Checkpoint& checkpoint() const { return checkpoint_; }
  void release() { held_.reset(); }

 private:
  Checkpoint checkpoint_;
  std::shared_ptr<detail::Held> held_;
};

// Goes through a run's checkpoints as they are committed. While it lives, those that it has yet to
// reach stay if they lack a Best rule's metric. For one thread at a time.
class Follower {
 public:
  Follower(std::shared_ptr<detail::Viewer> viewer, std::optional<Seconds> timeout);
  Follower(Follower&&) noexcept;
  Follower& operator=(Follower&&) noexcept;
  ~Follower();

  // Waits for the next checkpoint, which is held until the next call. Once the timeout has passed
  // with nothing new, it closes and returns nothing.
  std::optional<Checkpoint> next();
  // Lets go of everything, as destroying it does.
  void close();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Looks at a run without taking the writer's lock. Each call sees the folder as it is then.
// Safe to use from any thread.
class RunView {
 public:
  explicit RunView(std::shared_ptr<detail::Viewer> viewer);

  const Path& path() const;
  // Oldest first, without those known to be damaged.
  std::vector<Checkpoint> checkpoints() const;
  // Every save that was ever committed, retired ones too, oldest first.
  std::vector<Checkpoint> history() const;
  std::optional<Checkpoint> latest() const;
  // By the first Best rule. Empty without one. These pass over diverged checkpoints, if they can.
  std::optional<Checkpoint> best() const;
  std::optional<Checkpoint> worst() const;
  // That rule.
  std::optional<Best> ranking() const;

  // A pinned checkpoint is never retired. Durable on return, and safe beside a live writer.
  Checkpoint pin(const Selector& checkpoint) const;
  Checkpoint unpin(const Selector& checkpoint) const;
  // Throws UsageError if the checkpoint is gone.
  [[nodiscard]] Hold hold(const Selector& checkpoint) const;

  // Each checkpoint once, in commit order, starting with those present.
  [[nodiscard]] Follower follow(std::optional<Seconds> timeout = {}) const;
  // Adds or replaces metrics of a checkpoint, even a retired one, and moves the `best` link. Of
  // several saves of a step, it takes one that this view holds, or else the newest. Durable on
  // return, and retires nothing.
  Checkpoint report(const Selector& checkpoint, const Metrics& metrics) const;

  // Durably makes that checkpoint the one that the next `resume` takes. Deletes nothing. Throws
  // BusyError while another process has the run open.
  Checkpoint rewind(const Selector& checkpoint) const;
  // Applies the run's keep rules now, or for this once those in `keep`. Also removes what a rewind
  // has abandoned. Returns the checkpoints that it removes or makes slim, as they were before.
  std::vector<Checkpoint> prune(const std::vector<KeepRule>& keep = {}, bool dry_run = false) const;

 private:
  std::shared_ptr<detail::Viewer> viewer_;
};

// Throws IoError if `path` is no folder. It may be another program's, as `waypost ls` reads them.
// Such checkpoints have the commit number 0, and the step -1 if none is known. They can only be
// looked at: the members that would change or follow them throw UsageError.
RunView open(const Path& path);

// The runs in and below a folder, other programs' too, in path order. Warns of a subfolder that it
// cannot read, and throws IoError if that is `path`.
std::vector<RunView> runs(const Path& path);

// Makes a save due as often as costs this share of the time, and never while one is being written.
struct Overhead {
  // Throws UsageError unless it lies between 0 and 1.
  explicit Overhead(double share_of_time);

  double share;
};

// What the saves of one Run have cost since it was opened.
struct Stats {
  std::int64_t saves = 0;  // Without those that failed.
  double blocked_s = 0;    // In `save` and `wait`.
  double write_s = 0;      // Writing and retiring, in the background or not.
  std::uint64_t bytes = 0;
  double overhead = 0;  // The share of the time that was spent blocked.
};

struct RunOptions {
  std::vector<KeepRule> keep{};  // Empty keeps all. The newest and the pinned always stay.
  std::vector<Every> every{};    // When `due` is true.
  std::string filename = "step-{step:08d}.pt";       // May name metrics too.
  std::vector<int> stop_on{};                        // Signals that make `due` true.
  std::optional<std::uint64_t> max_staging_bytes{};  // By default, room for one copy of the state.
  // Numbers, strings, lists and dicts, stored in each checkpoint. `resume` warns of what differs.
  Value config{};
  std::optional<Overhead> overhead{};  // Makes `due` true too.
};

struct SaveOptions {
  Dict state{};  // Extra top-level entries.
  bool pin = false;
  bool wait = false;  // Write from the objects themselves, and return when durable.
};

struct ResumeOptions {
  std::optional<Path> init{};  // Starting state for a run that has no checkpoints.
  std::optional<std::vector<std::string>> only{};
  std::vector<std::string> skip{};
  bool strict = true;  // Whether a tracked name that the file lacks is a MismatchError.
};

// The one writer of a run. Its own members are for one thread at a time.
class Run : public RunView {
 public:
  // Creates the folder. Throws BusyError if another process has the run open; an earlier Run of
  // this process on the same folder is closed.
  explicit Run(const Path& path, const RunOptions& options = {});
  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;
  // Waits for saves. If one failed and no call threw that, the process will exit with status 1.
  ~Run();

  // `save` may return views of live memory, which is copied before Run::save returns.
  // `check`, if given, throws to refuse a checkpoint before any object has been changed.
  // `trained` lists the dotted keys of the state in which NaN means a divergence. By default that
  // is all of "model", and the "state" of a Dict that has "param_groups", as an optimizer's does.
  void track(std::string name, std::function<Value()> save,
             std::function<void(const Value&)> restore,
             std::function<void(const Value&)> check = {},
             std::function<std::vector<std::string>()> trained = {});

  // Returns once the state is copied. First throws the failure of an earlier save, if no call has.
  Pending<Checkpoint> save(std::int64_t step, const Metrics& metrics = {},
                           const SaveOptions& options = {});

  // Restores the tracked objects, or returns nothing in a new run. Passes over damaged and diverged
  // checkpoints with a warning, and throws DamagedError if none is sound. A failure leaves the
  // objects as they were.
  std::optional<Checkpoint> resume(const Selector& source = Which::Latest,
                                   const ResumeOptions& options = {});

  // Waits for the saves first. `due` and `save` then throw until `resume` has been called.
  Checkpoint rewind(const Selector& checkpoint);

  // Whether to save now: by `every`, if `last`, or because a signal in `stop_on` has arrived.
  bool due(std::int64_t step, bool last = false);
  // Whether `due` has reported such a signal.
  bool stopping() const;
  // The step last resumed or saved; 0 in a new run.
  std::int64_t step() const;
  bool is_best(const Metrics& metrics) const;
  Stats stats() const;

  // Waits until every save is durable. Throws a save's failure, or TimeoutError.
  void wait(std::optional<Seconds> timeout = {});
  // Waits likewise, and gives up the writer's lock. After a TimeoutError the run is still open.
  void close(std::optional<Seconds> timeout = {});

 private:
  struct State;
  explicit Run(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace waypost
