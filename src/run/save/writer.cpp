#include "run/save/writer.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "io/parallel_write.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Errors name the checkpoint, and not the hidden file that was being written.
void commit(SaveJob& job, const Producer& produce) {
  try {
    job.commit(produce);
  } catch (const IoError& error) {
    throw IoError(error.code(), job.path, job.label + " was not saved: " + error.action(),
                  error.remedy());
  }
}

}  // namespace

void run_streaming(SaveJob& job, Feeder* feeder) {
  commit(job, [&](Sink& sink) { stream(job.plan, sink, feeder); });
}

void Writer::join() {
  std::unique_lock lock(mutex_);
  if (held_back_) {
    start_working();
  }
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) {
    thread.join();
  }
}

std::shared_ptr<detail::Outcome> Writer::submit(SaveJob job, Feeder* feeder, bool blocking) {
  throw_failure();
  const std::shared_ptr<Buffer> staging =
      blocking ? nullptr : staging_.lease(job.plan.size, in_batch_);
  if (!staging) {
    drain();
    throw_failure();
    run_streaming(job, feeder);
    auto outcome = std::make_shared<detail::Outcome>(job.label);
    outcome->finish(nullptr);
    return outcome;
  }
  std::shared_ptr<Arrival> arrival;
  try {
    throw_failure();  // One may have come during the wait for memory.
    const std::shared_ptr<LateCopy> late = job.late;
    if (late) {
      late->take(job.plan);
    }
    arrival = std::make_shared<Arrival>(job.label, detail::is_exiting);
    fill(job.plan, staging, feeder, arrival);
    const std::lock_guard lock(mutex_);
    auto outcome = enqueue({std::move(job), staging, arrival});
    if (late) {
      late->aim(staging);
    }
    return outcome;
  } catch (...) {
    if (arrival) {
      arrival->await_silence();
    }
    staging_.give_back(staging);
    throw;
  }
}

void Writer::begin_batch() {
  const std::lock_guard lock(mutex_);
  in_batch_ = true;
}

void Writer::after_saves(std::string label, const Path& path, std::function<void(bool)> action) {
  const std::lock_guard lock(mutex_);
  in_batch_ = false;
  auto instead = [earlier = watched_, action = std::move(action)] {
    action(std::none_of(earlier.begin(), earlier.end(),
                        [](const Watched& each) { return each.outcome->has_failed(); }));
  };
  enqueue({{std::move(label), path, {}, {}}, nullptr, nullptr, std::move(instead)});
}

void Writer::start_working() {
  if (!working_) {
    if (thread_.joinable()) {
      thread_.join();
    }
    thread_ = start_thread([this] { work(); });
    working_ = true;
  }
  held_back_ = false;
}

std::shared_ptr<detail::Outcome> Writer::enqueue(Queued queued) {
  if (in_batch_) {
    held_back_ = true;
  } else {
    start_working();
  }
  auto outcome = std::make_shared<detail::Outcome>(queued.job.label);
  watched_.push_back({queued.job.path, outcome});
  queue_.emplace_back(std::move(queued), outcome);
  return outcome;
}

void Writer::work() {
  worker_ = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    auto [queued, outcome] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::shared_ptr<Buffer> unreturned;
    outcome->finish(write(std::move(queued), unreturned));
    if (unreturned) {  // Only now, so that a save that waits for it sees the failure.
      staging_.give_back(unreturned);
    }
    lock.lock();
  }
  worker_ = std::thread::id();
  working_ = false;
}

std::exception_ptr Writer::write(Queued queued, std::shared_ptr<Buffer>& unreturned) {
  unreturned = std::move(queued.staging);
  SaveJob job =
      std::move(queued.job);  // Gone, with what it wrote, before anyone hears of a failure.
  try {
    if (queued.instead) {
      queued.instead();
      return nullptr;
    }
    if (job.late) {
      job.late->await_end();
    }
    // A copy that has failed says so inside the commit, where other ranks hear of it.
    commit(job, [&](Sink& sink) {
      if (job.late) {
        job.late->require_whole(job.label);
      }
      write_staged(job.plan, *unreturned, *queued.arrival, sink);
      staging_.give_back(std::exchange(unreturned, nullptr));
    });
    return nullptr;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "waypost: error: %s\n", error.what());
    if (queued.arrival) {  // The staging is not free while anything is being copied to it.
      queued.arrival->await_silence();
    }
    return std::current_exception();
  }
}

void Writer::drain(std::optional<Seconds> timeout) {
  std::unique_lock lock(mutex_);
  if (held_back_) {
    start_working();
  }
  const std::deque<Watched> watched = watched_;
  lock.unlock();
  if (watched.empty() || watched.back().outcome->await(timeout)) {
    return;
  }
  std::string labels;
  for (const Watched& each : watched) {
    if (!each.outcome->is_done()) {
      labels += (labels.empty() ? "" : ", ") + each.outcome->label();
    }
  }
  if (!labels.empty()) {
    fail<TimeoutError>("not durable yet: {}; saving goes on, so wait again", labels);
  }
}

std::vector<Path> Writer::unfinished_paths() {
  const std::lock_guard lock(mutex_);
  std::vector<Path> paths;
  for (const Watched& each : watched_) {
    if (!each.outcome->is_done()) {
      paths.push_back(each.path);
    }
  }
  return paths;
}

void Writer::throw_failure() {
  std::exception_ptr first;
  {
    const std::lock_guard lock(mutex_);
    for (; !watched_.empty() && watched_.front().outcome->is_done(); watched_.pop_front()) {
      if (watched_.front().outcome->has_untold_failure()) {
        const auto failure = watched_.front().outcome->take_failure();
        first = first ? first : failure;
      }
    }
  }
  if (first) {
    std::rethrow_exception(first);
  }
}

}  // namespace waypost
