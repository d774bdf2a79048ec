#include "run/save/background_slimmer.hpp"

#include "io/threads.hpp"

namespace waypost {

BackgroundSlimmer::~BackgroundSlimmer() {
  is_cancelled_ = true;
  if (thread_.joinable()) {
    thread_.join();
  }
}

void BackgroundSlimmer::ask(std::vector<Slimming> slimmings) {
  const std::lock_guard lock(mutex_);
  queue_.assign(std::move_iterator(slimmings.begin()), std::move_iterator(slimmings.end()));
  if (queue_.empty() || outcome_) {
    return;
  }
  if (thread_.joinable()) {
    thread_.join();
  }
  is_cancelled_ = false;
  thread_ = start_thread([this] { work(); });
  outcome_ = std::make_shared<detail::Outcome>("making checkpoints slim");
}

std::vector<Entry> BackgroundSlimmer::take_results() {
  const std::lock_guard lock(mutex_);
  return std::exchange(results_, {});
}

void BackgroundSlimmer::finish(std::optional<Seconds> timeout) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<detail::Outcome> outcome = outcome_;
  lock.unlock();
  if (outcome && !outcome->await(timeout)) {
    is_cancelled_ = true;
    const InterruptScope uninterrupted([] {});
    outcome->await({});
  }
  lock.lock();
  if (!outcome_ && thread_.joinable()) {
    thread_.join();
  }
}

void BackgroundSlimmer::work() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty() && !is_cancelled_ && !must_stop_()) {
    const Slimming slimming = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::optional<Entry> slim = attempt(slimming);
    lock.lock();
    if (slim) {
      results_.push_back(std::move(*slim));
    }
  }
  std::exchange(outcome_, nullptr)->finish(nullptr);
}

std::optional<Entry> BackgroundSlimmer::attempt(const Slimming& slimming) {
  struct Stopped : std::exception {};
  const InterruptScope until_stopped([this] {
    if (is_cancelled_ || must_stop_()) {
      throw Stopped();
    }
  });
  try {
    return slimmer_.slim(slimming);
  } catch (const Stopped&) {
    return std::nullopt;  // The next save asks again.
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const IoError*>(&error);  // Its path is a hidden name.
    warn_once_(compose("{} stays whole for now, as it could not be made slim: {}",
                       quote_path(inventory_.folder().path / slimming.entry.name),
                       refusal == nullptr ? error.what() : refusal->reason()));
    return std::nullopt;
  }
}

}  // namespace waypost
