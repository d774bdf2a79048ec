#include "ops/drill/noise.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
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
    const Role role = role_of(change);
    const std::size_t dot = change.key.rfind('.');
    if (role == Role::GlobalGenerator) {  // Its other entries may be equal by chance.
      names_.insert(generator_name(change.key));
    } else if ((!change.before || !change.after) && role != Role::Metric &&
               dot != std::string::npos) {
      names_.insert(
          change.key.substr(0, dot));  // The next trial will have yet other keys in there.
    } else {
      names_.insert(change.key);
    }
  }
}

std::vector<Change> Noise::filter(std::vector<Change> changes) {
  for (const Change& change : changes) {
    if (!covers(change.key) && is_time_of_day(change.before) && is_time_of_day(change.after)) {
      names_.insert(change.key);
    }
  }
  std::erase_if(changes, [&](const Change& change) { return covers(change.key); });
  return changes;
}

bool Noise::hides_training(const std::vector<Change>& moving) const {
  const auto is_noisy_state = [&](const Change& change) {
    return covers(change.key) && may_be_trained(change);
  };
  const auto is_repeated_tensor = [&](const Change& change) {
    return !covers(change.key) && role_of(change) == Role::Weights;
  };
  return std::ranges::any_of(moving, is_noisy_state) &&
         std::ranges::none_of(moving, is_repeated_tensor);
}

bool Noise::covers(const std::string& key) const {
  for (std::size_t dot = key.find('.'); dot != key.npos; dot = key.find('.', dot + 1)) {
    if (names_.contains(key.substr(0, dot))) {
      return true;
    }
  }
  return names_.contains(key);
}

}  // namespace waypost::drill
