#include "catalog/retention/spelling.hpp"

#include <array>

#include "catalog/retention/ranking.hpp"
#include "catalog/retention/rules.hpp"
#include "value/messages.hpp"
#include "value/parse.hpp"

namespace waypost {
namespace {

constexpr std::string_view kOnlyField = ":only=";

std::string joined_names(const KeepRule& rule, std::string_view separator) {
  std::string text;
  for (const std::string& name : only_of(rule)) {
    text.append(text.empty() ? "" : separator).append(name);
  }
  return text;
}

// Takes the text up to the separator off the front.
std::string_view take_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), field.size() + 1));
  return field;
}

std::optional<KeepRule> parse_every(std::string_view interval,
                                    const std::vector<std::string>& only) {
  constexpr auto kUnits =
      std::to_array<std::pair<char, double>>({{'s', 1}, {'m', 60}, {'h', 3600}, {'d', 86400}});
  for (const auto& [unit, seconds] : kUnits) {
    if (interval.ends_with(unit)) {
      const auto count = parse_whole<double>(interval.substr(0, interval.size() - 1));
      return count ? std::optional(Every(Seconds(*count * seconds), only)) : std::nullopt;
    }
  }
  const auto steps = parse_whole<std::int64_t>(interval);
  return steps ? std::optional(Every(*steps, only)) : std::nullopt;
}

std::optional<KeepRule> parse_fields(std::string_view text, const std::vector<std::string>& only) {
  const std::string_view kind = take_field(text, ':');
  if (kind == "every") {
    return parse_every(text, only);
  }
  const auto count = parse_whole<std::int64_t>(take_field(text, ':'));
  if (count && kind == "last" && text.empty()) {
    return Last(*count, only);
  }
  if (count && kind == "best" && (text.ends_with(":min") || text.ends_with(":max"))) {
    // A metric's name may have colons of its own.
    return Best(*count, std::string(text.substr(0, text.rfind(':'))),
                text.ends_with(":min") ? Mode::Min : Mode::Max, only);
  }
  return std::nullopt;
}

}  // namespace

std::string rule_text(const KeepRule& rule) {
  const std::string only =
      only_of(rule).empty() ? "" : compose(", only=[{}]", printable(joined_names(rule, ", ")));
  if (const auto* last = std::get_if<Last>(&rule)) {
    return compose("Last({}{})", last->n, only);
  }
  if (const auto* best = std::get_if<Best>(&rule)) {
    return compose("Best({}, {}, {}{})", best->n, printable(best->metric), mode_text(best->mode),
                   only);
  }
  const auto& every = std::get<Every>(rule);
  return every.steps > 0 ? compose("Every({}{})", every.steps, only)
                         : compose("Every({} s{})", every.time.count(), only);
}

std::string rule_argument(const KeepRule& rule) {
  const std::string only =
      only_of(rule).empty() ? "" : std::string(kOnlyField) + joined_names(rule, ",");
  if (const auto* last = std::get_if<Last>(&rule)) {
    return compose("last:{}{}", last->n, only);
  }
  if (const auto* best = std::get_if<Best>(&rule)) {
    return compose("best:{}:{}:{}{}", best->n, best->metric, mode_text(best->mode), only);
  }
  const auto& every = std::get<Every>(rule);
  return every.steps > 0 ? compose("every:{}{}", every.steps, only)
                         : compose("every:{}s{}", every.time.count(), only);
}

KeepRule parse_rule(std::string_view argument) {
  const std::size_t end = argument.rfind(kOnlyField);
  std::vector<std::string> only;
  if (end != argument.npos) {
    std::string_view names = argument.substr(end + kOnlyField.size());
    do {
      only.emplace_back(take_field(names, ','));
    } while (!names.empty());
  }
  auto rule = parse_fields(argument.substr(0, end), only);
  if (!rule) {
    fail<UsageError>(
        "{} is no keep rule; write one as last:2, best:3:val_loss:min, every:1000 or every:6h, and "
        "add :only=model "
        "to keep just that entry",
        quote(argument));
  }
  return std::move(*rule);
}

}  // namespace waypost
