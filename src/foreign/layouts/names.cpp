#include "foreign/layouts/names.hpp"

#include <algorithm>
#include <charconv>

#include "value/parse.hpp"

namespace waypost::layouts {
namespace {

constexpr std::string_view kSeparators = "-_./ =";
constexpr std::string_view kDigits = "0123456789";

bool starts_word(std::string_view name, std::size_t at) {
  return at == 0 || kSeparators.find(name[at - 1]) != name.npos;
}

bool has_word(std::string_view name, std::string_view word) {
  for (auto at = name.find(word); at != name.npos; at = name.find(word, at + 1)) {
    const std::size_t end = at + word.size();
    if (starts_word(name, at) && (end == name.size() || starts_word(name, end + 1))) {
      return true;
    }
  }
  return false;
}

std::optional<std::int64_t> step_after(std::string_view name, std::string_view label) {
  const std::size_t at = name.find(label);
  if (at == name.npos || !starts_word(name, at)) {
    return std::nullopt;
  }
  name.remove_prefix(at + label.size());
  name.remove_prefix(name.find_first_of("-_=") == 0 ? 1 : 0);
  const std::size_t end = std::min(name.find_first_not_of(kDigits), name.size());
  const bool fraction =
      name.substr(end).starts_with('.') && name.find_first_of(kDigits, end) == end + 1;
  return fraction ? std::nullopt : parse_step(name.substr(0, end));
}

}  // namespace

std::optional<std::int64_t> parse_step(std::string_view text) {
  return text.starts_with('-') ? std::nullopt : parse_whole<std::int64_t>(text);
}

std::optional<double> parse_number(std::string_view text) { return parse_whole<double>(text); }

std::optional<std::string_view> between(std::string_view name, std::string_view prefix,
                                        std::string_view suffix) {
  if (!name.starts_with(prefix) || !name.substr(prefix.size()).ends_with(suffix)) {
    return std::nullopt;
  }
  return name.substr(prefix.size(), name.size() - prefix.size() - suffix.size());
}

std::string_view leaf_of(std::string_view path) {
  path = path.substr(0, path.find_last_not_of("/\\") + 1);
  return path.substr(path.find_last_of("/\\") + 1);
}

Metrics named_numbers(std::string_view name) {
  Metrics numbers;
  for (auto equals = name.find('='); equals != name.npos; equals = name.find('=')) {
    std::string_view key = name.substr(0, equals);
    key.remove_prefix(key.find_last_of("-, ") + 1);
    key.remove_prefix(std::min(key.find_first_not_of(kSeparators), key.size()));
    name.remove_prefix(equals + 1);
    double number = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
    const auto length = static_cast<std::size_t>(end - name.data());
    // "0.5.ckpt" and "3.ckpt" both end a number, but "3b" and "nano" are none.
    if (error == std::errc() && !key.empty() &&
        (length == name.size() || name[length - 1] == '.' || starts_word(name, length + 1))) {
      numbers[std::string(key)] = number;
      name.remove_prefix(length);
    }
  }
  return numbers;
}

std::optional<std::int64_t> step_in_name(std::string_view name) {
  for (const char* label :
       {"step", "steps", "iter", "iteration", "epoch", "ep", "checkpoint", "ckpt"}) {
    if (const auto step = step_after(name, label)) {
      return step;
    }
  }
  const std::size_t dot = name.find('.');
  const std::string_view stem = name.substr(0, dot);
  const bool fraction = dot != name.npos && name.find_first_of(kDigits, dot) == dot + 1;
  const bool shard = stem.find("-of-") != stem.npos;
  return fraction || shard ? std::nullopt : parse_step(stem.substr(stem.find_last_of("-_") + 1));
}

bool names_the_best(std::string_view name) { return has_word(name, "best"); }

bool names_the_latest(std::string_view name) {
  return has_word(name, "last") || has_word(name, "latest");
}

std::optional<std::int64_t> trainer_step(std::string_view name) {
  return parse_step(between(name, "checkpoint-", "").value_or(""));
}

}  // namespace waypost::layouts
