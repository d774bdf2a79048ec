#include "ops/drill/noise.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <ctime>
#include <optional>

#include "ops/drill/entries.hpp"

namespace waypost::drill {
namespace {

// Whether the text is a Unix time of the last or next day, or a string that holds today's date.
bool is_time_of_day(const std::optional<std::string>& text) {
  if (!text) {
    return false;
  }
  constexpr double kDaySeconds = 86400;
  const std::time_t now = std::time(nullptr);
  const double number = std::strtod(text->c_str(), nullptr);
  for (const double per_second : {1.0, 1e3, 1e6, 1e9}) {
    if (std::fabs(number / per_second - static_cast<double>(now)) < kDaySeconds) {
      return true;
    }
  }
  std::array<std::tm, 2> days{};
  ::localtime_r(&now, &days[0]);
  ::gmtime_r(&now, &days[1]);
  return text->starts_with('\'') && std::ranges::any_of(days, [&](const std::tm& day) {
           std::array<char, 16> dashed{};
           std::array<char, 16> packed{};
           std::strftime(dashed.data(), dashed.size(), "%Y-%m-%d", &day);
           std::strftime(packed.data(), packed.size(), "%Y%m%d", &day);
           return text->find(dashed.data()) != text->npos ||
                  text->find(packed.data()) != text->npos;
         });
}

std::string noise_name(const Change& change) {
  if (role_of(change) == Role::GlobalGenerator) {
    return generator_name(change.key);  // Some of its entries may be equal by chance.
  }
  // Where the keys themselves are noise, the next trial will have yet other ones.
  return change.before && change.after ? change.key : top_name(change.key) + ".*";
}

}  // namespace

bool has_weights(const std::vector<Change>& changes) {
  return std::ranges::any_of(changes, [](const Change& change) {
    const Role role = role_of(change);
    return role == Role::Weights || role == Role::OptimizerState;
  });
}

bool may_be_trained(const Change& change) {
  const Role role = role_of(change);
  return role != Role::GlobalGenerator && role != Role::Generator && role != Role::Metric &&
         role != Role::Clock && !is_time_of_day(change.before) && !has_word(change.key, {"seed"});
}

void Noise::learn(const std::vector<Change>& changes) {
  for (const Change& change : changes) {
    names_.insert(noise_name(change));
  }
}

std::vector<Change> Noise::without_ignored(std::vector<Change> changes) const {
  std::erase_if(changes, [&](const Change& change) { return is_ignored(change); });
  return changes;
}

std::vector<Change> Noise::filter(std::vector<Change> changes) {
  for (const Change& change : changes) {
    const bool is_clock = (is_time_of_day(change.before) && is_time_of_day(change.after)) ||
                          (is_named_as_clock(change.key) && change.elements <= 1);
    if (!covers(change) && is_clock) {
      names_.insert(noise_name(change));
    }
  }
  std::erase_if(changes, [&](const Change& change) { return covers(change); });
  return changes;
}

bool Noise::hides_training(const std::vector<Change>& moving) const {
  const auto is_noisy_state = [&](const Change& change) {
    return covers(change) && !is_ignored(change) && may_be_trained(change);
  };
  const auto is_repeated_tensor = [&](const Change& change) {
    return !covers(change) && role_of(change) == Role::Weights;
  };
  return std::ranges::any_of(moving, is_noisy_state) &&
         std::ranges::none_of(moving, is_repeated_tensor);
}

bool Noise::is_ignored(const Change& change) const {
  return std::ranges::any_of(ignored_, [&](const std::string& path) {
    const auto holds = [&](std::string_view key) {
      return key == path || key.starts_with(path + ".");
    };
    return holds(change.key) || holds(without_rank(change.key));
  });
}

bool Noise::covers(const Change& change) const {
  return names_.contains(noise_name(change)) || is_ignored(change);
}

}  // namespace waypost::drill
