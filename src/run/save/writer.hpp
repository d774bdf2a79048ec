// Commits saves in order, in the background and in bounded memory.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "io/plan.hpp"
#include "io/sink.hpp"
#include "io/staging.hpp"
#include "run/save/late_copy.hpp"
#include "run/save/outcome.hpp"

namespace waypost {

struct SaveJob {
  std::string label;  // As in "step 200".
  Path path;          // For messages.
  Plan plan;
  // Makes the bytes of its argument durable. May run on another thread.
  std::function<void(const Producer&)> commit;
  std::shared_ptr<LateCopy> late{};  // Unused by a save that is not staged.
};

// Runs a job on this thread, straight from the sources.
void run_streaming(SaveJob& job, Feeder* feeder);

// `submit`, `prefault` and `release_memory` are for one thread at a time.
class Writer {
 public:
  explicit Writer(std::optional<std::uint64_t> max_staging_bytes) : staging_(max_staging_bytes) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() { join(); }

  // Waits for the saves, and for the thread that made them to end.
  void join();

  // Returns once the sources are no longer needed, but for those of `job.late`, and those that
  // `feeder` is still copying. If `blocking`, or if the file is too large to stage, that is when it
  // is durable. First throws any failure that nobody was told of.
  std::shared_ptr<detail::Outcome> submit(SaveJob job, Feeder* feeder, bool blocking);

  // The saves that follow are the files of one snapshot. They share the memory for one, and none is
  // written before `after_saves` or a wait, so that copying has every core. Call it after `drain`.
  void begin_batch();

  // Runs `action` in its turn, after the saves so far, and tells it whether all that were
  // unfinished or unreported became durable. It counts as a save to `path`, and fails as one.
  void after_saves(std::string label, const Path& path, std::function<void(bool)> action);

  // Waits for the saves so far. Throws TimeoutError, but not their failures.
  void drain(std::optional<Seconds> timeout = {});
  std::vector<Path> unfinished_paths();
  // Whether the caller is a job that runs in the background.
  bool is_on_its_thread() const { return worker_ == std::this_thread::get_id(); }
  // Throws the first failure that nobody was told of. Later ones were printed, and count as told.
  void throw_failure();

  std::shared_ptr<Buffer> prefault(std::uint64_t size_bytes) {
    return staging_.prefault(size_bytes);
  }
  // After `drain`.
  void release_memory() { staging_.clear(); }

 private:
  struct Queued {
    SaveJob job;
    std::shared_ptr<Buffer> staging;
    std::shared_ptr<Arrival> arrival;
    std::function<void()> instead{};  // Of a save.
  };
  struct Watched {
    Path path;
    std::shared_ptr<detail::Outcome> outcome;
  };

  // The caller of these two holds `mutex_`.
  std::shared_ptr<detail::Outcome> enqueue(Queued queued);
  void start_working();
  void work();
  std::exception_ptr write(Queued queued, std::shared_ptr<Buffer>& unreturned);

  StagingPool staging_;
  std::mutex mutex_;
  std::deque<std::pair<Queued, std::shared_ptr<detail::Outcome>>> queue_;
  std::deque<Watched> watched_;  // Unfinished, or failed with nobody told.
  bool working_ = false;
  bool in_batch_ = false;
  bool held_back_ = false;  // The queue has saves of a batch, and no thread is to take them yet.
  std::atomic<std::thread::id> worker_;  // That of `thread_`, while it works.
  std::thread thread_;  // Lives only while there is work, so that forking is usually clean.
};

}  // namespace waypost
