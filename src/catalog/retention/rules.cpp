#include "value/messages.hpp"
#include "waypost/keep.hpp"

namespace waypost {
namespace {

std::int64_t checked_count(const char* rule, std::int64_t count) {
  if (count < 1) {
    fail<UsageError>("{} needs a count of at least 1, not {}; to keep all, give no rules", rule,
                     count);
  }
  return count;
}

}  // namespace

Last::Last(std::int64_t count) : n(checked_count("Last", count)) {}

Best::Best(std::int64_t count, std::string metric_name, Mode direction)
    : n(checked_count("Best", count)), metric(std::move(metric_name)), mode(direction) {
  if (metric.empty()) {
    throw UsageError("Best needs the name of a metric, such as 'val_loss'");
  }
}

Every::Every(std::int64_t step_count) : steps(step_count) {
  if (steps < 1) {
    fail<UsageError>("an interval must be at least 1 step, not {}", steps);
  }
}

Every::Every(Seconds duration) : time(duration) {
  if (!(time.count() >= 1e-6 && time.count() < 1e12)) {
    fail<UsageError>("an interval of time must be positive, not {} s", time.count());
  }
}

}  // namespace waypost
