#include "run/cost.hpp"

#include <algorithm>
#include <vector>

#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::size_t kRecentSaves = 5;
// A disk that hangs once must not leave the run without a checkpoint for a hundred times as long.
constexpr double kMostAboveMedian = 3;

}  // namespace

Overhead::Overhead(double share_of_time) : share(share_of_time) {
  if (!(share > 0 && share < 1)) {
    fail<UsageError>(
        "Overhead takes a share of the time between 0 and 1, such as 0.01 for 1%, not {}", share);
  }
}

void CostMeter::note_submitted(std::shared_ptr<detail::Outcome> outcome) {
  const std::lock_guard lock(mutex_);
  std::erase_if(outcomes_, [&](const auto& each) {
    const bool is_done = each->is_done();
    stats_.saves += is_done && !each->has_failed() ? 1 : 0;
    return is_done;
  });
  outcomes_.push_back(std::move(outcome));
  last_save_ = Clock::now();
  recent_costs_.emplace_back(0);
  if (recent_costs_.size() > kRecentSaves) {
    recent_costs_.pop_front();
  }
}

void CostMeter::note_blocked(Seconds time) {
  const std::lock_guard lock(mutex_);
  stats_.blocked_s += time.count();
  if (!recent_costs_.empty()) {
    recent_costs_.back() += time;
  }
}

void CostMeter::note_written(std::uint64_t size_bytes, Seconds time) {
  const std::lock_guard lock(mutex_);
  stats_.bytes += size_bytes;
  stats_.write_s += time.count();
}

void CostMeter::close() {
  const std::lock_guard lock(mutex_);
  closed_ = closed_.value_or(Clock::now());
}

Stats CostMeter::stats() const {
  const std::lock_guard lock(mutex_);
  Stats stats = stats_;
  stats.saves +=
      std::ranges::count_if(outcomes_, [](const auto& each) { return !each->has_failed(); });
  const Seconds open = closed_.value_or(Clock::now()) - opened_;
  stats.overhead =
      stats.blocked_s == 0 ? 0 : stats.blocked_s / std::max(open.count(), stats.blocked_s);
  return stats;
}

bool CostMeter::has_paid_for_last_save(const Overhead& overhead) const {
  const std::lock_guard lock(mutex_);
  if (recent_costs_.empty()) {
    return true;  // Only a save can show what one costs.
  }
  std::vector<Seconds> costs(recent_costs_.begin(), recent_costs_.end());
  std::ranges::sort(costs);
  const Seconds cost =
      std::min(recent_costs_.back(), kMostAboveMedian * costs[(costs.size() - 1) / 2]);
  return outcomes_.back()->is_done() &&
         Clock::now() - last_save_ >= cost * (1 / overhead.share - 1);
}

}  // namespace waypost
