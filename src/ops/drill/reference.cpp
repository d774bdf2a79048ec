#include "ops/drill/reference.hpp"

#include <algorithm>

namespace waypost::drill {

bool Reference::begins_stop(const Event& saved) const {
  // Without this bound, a job that gives every save the same step would never reach a stop.
  constexpr std::ptrdiff_t kMostOfOneRun = 3;
  return saves_.empty() || saves_.back().step != saved.step ||
         std::ranges::count_if(saves_, [&](const Save& save) {
           return save.stop == saves_.back().stop && save.run == saved.run;
         }) == kMostOfOneRun;
}

Save& Reference::add(const Event& saved) {
  const std::size_t stop = begins_stop(saved) ? stops() : stops() - 1;
  saves_.push_back({saved.run, saved.step, saves_.size(), stop});
  return saves_.back();
}

std::size_t Reference::saves_at(std::size_t stop) const {
  return static_cast<std::size_t>(
      std::ranges::count_if(saves_, [&](const Save& save) { return save.stop == stop; }));
}

std::vector<std::int64_t> Reference::steps() const {
  std::vector<std::int64_t> steps(stops());
  for (const Save& save : saves_) {
    steps[save.stop] = save.step;
  }
  return steps;
}

std::vector<const Save*> Reference::saves_of(const Path& run) const {
  std::vector<const Save*> found;
  for (const Save& save : saves_) {
    if (save.run == run) {
      found.push_back(&save);
    }
  }
  return found;
}

void Reference::begin_trial() {
  for (Save& save : saves_) {
    save.is_matched = false;
  }
}

Save* Reference::next_of(const Path& run) {
  const auto found = std::ranges::find_if(
      saves_, [&](const Save& save) { return save.run == run && !save.is_matched; });
  return found == saves_.end() ? nullptr : &*found;
}

const Save* Reference::last_matched_of(const Path& run) const {
  const auto found = std::find_if(saves_.rbegin(), saves_.rend(), [&](const Save& save) {
    return save.run == run && save.is_matched;
  });
  return found == saves_.rend() ? nullptr : &*found;
}

std::map<Path, std::int64_t> Reference::last_matched_steps() const {
  std::map<Path, std::int64_t> steps;
  for (const Save& save : saves_) {
    if (save.is_matched) {
      steps[save.run] = save.step;
    }
  }
  return steps;
}

const Save* Reference::next() const {
  const auto found =
      std::ranges::find_if(saves_, [](const Save& save) { return !save.is_matched; });
  return found == saves_.end() ? nullptr : &*found;
}

bool Reference::is_complete(std::size_t stop) const {
  return std::ranges::all_of(
      saves_, [&](const Save& save) { return save.stop != stop || save.is_matched; });
}

}  // namespace waypost::drill
