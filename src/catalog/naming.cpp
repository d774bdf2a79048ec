#include "catalog/naming.hpp"

#include <cmath>

#include "value/messages.hpp"
#include "value/parse.hpp"

namespace waypost {
namespace {

template <class Number>
std::string formatted(const std::string& format, Number number) {
  return compose(fmt::runtime("{:" + format + "}"), number);
}

std::string formatted_metric(const std::string& format, double value) {
  if (!format.ends_with('d')) {
    return formatted(format, value);
  }
  return std::abs(value) < 1e18 ? formatted(format, std::llround(value)) : formatted("", value);
}

}  // namespace

Naming::Naming(std::string_view pattern) {
  const auto refuse = [&](std::string_view why) {
    fail<UsageError>("the filename {} {}; an example is 'step-{{step:08d}}.pt'", quote(pattern),
                     why);
  };
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    const char c = pattern[at];
    const bool brace = c == '{' || c == '}';
    if (!brace || (at + 1 < pattern.size() && pattern[at + 1] == c)) {
      (fields_.empty() ? text_before_ : fields_.back().text_after) += c;
      at += brace ? 1 : 0;
      continue;
    }
    const std::size_t end = pattern.find_first_of("{}", at + 1);
    if (c == '}' || end == std::string_view::npos || pattern[end] == '{') {
      refuse("has an unmatched brace");
    }
    const std::string_view field = pattern.substr(at + 1, end - at - 1);
    const std::size_t colon = std::min(field.find(':'), field.size());
    if (colon == 0) {
      refuse("has a field with no name");
    }
    fields_.push_back({std::string(field.substr(0, colon)),
                       std::string(field.substr(std::min(colon + 1, field.size()))),
                       {}});
    at = end;
  }
  if (fields_.empty()) {
    refuse("names neither the step nor a metric");
  }
  Metrics samples;
  for (const std::string& metric : metrics()) {
    samples[metric] = 0.5;
  }
  std::string sample;
  try {
    sample = name(1, samples);
  } catch (const fmt::format_error& error) {
    refuse(compose("has a format that does not suit its field ({})", error.what()));
  }
  if (sample.starts_with('.') || sample.size() > 200 ||
      sample.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    refuse("must be a plain name: under 200 bytes, with no '/' and no leading dot");
  }
}

std::string Naming::name(std::int64_t step, const Metrics& metrics) const {
  std::string name = text_before_;
  for (const Field& field : fields_) {
    const auto metric = metrics.find(field.name);
    name += field.name == "step"      ? formatted(field.format, step)
            : metric == metrics.end() ? "nan"
                                      : formatted_metric(field.format, metric->second);
    name += field.text_after;
  }
  return name;
}

std::string free_name(const std::string& stem, const std::string& separator,
                      const std::string& ending, const IsTaken& is_taken) {
  std::string name = stem + ending;
  for (std::size_t nth = 2; is_taken(name); ++nth) {
    name = compose("{}{}{}{}", stem, separator, nth, ending);
  }
  return name;
}

std::string Naming::free_variant(const std::string& name, const IsTaken& is_taken) const {
  const std::string ending = name.ends_with(extension()) ? extension() : "";
  return free_name(name.substr(0, name.size() - ending.size()), "-", ending, is_taken);
}

std::string Naming::extension() const {
  const std::string& last = fields_.back().text_after;
  return last.substr(std::min(last.rfind('.'), last.size()));
}

std::vector<std::string> Naming::metrics() const {
  std::vector<std::string> names;
  for (const Field& field : fields_) {
    if (field.name != "step") {
      names.push_back(field.name);
    }
  }
  return names;
}

std::optional<std::int64_t> Naming::match(std::string_view name) const {
  std::int64_t step = 0;
  const bool matches =
      name.starts_with(text_before_) && match_from(0, name.substr(text_before_.size()), step);
  return matches ? std::optional(step) : std::nullopt;
}

bool Naming::match_from(std::size_t field, std::string_view rest, std::int64_t& step) const {
  if (field == fields_.size()) {
    return rest.empty();
  }
  const std::string& after = fields_[field].text_after;
  const auto fits = [&](std::string_view text) {
    if (fields_[field].name != "step") {
      return parse_whole<double>(text).has_value();
    }
    const auto number = parse_whole<std::int64_t>(text);
    step = number.value_or(step);
    return number.has_value();
  };
  for (std::size_t length = rest.size(); length > 0; --length) {
    const std::string_view text = rest.substr(0, length);
    if (rest.substr(length).starts_with(after) && fits(text) &&
        match_from(field + 1, rest.substr(length + after.size()), step)) {
      return true;
    }
    if (after.empty() && field + 1 < fields_.size() && length + 8 < rest.size()) {
      break;  // Fields with nothing between them could be split in too many ways.
    }
  }
  return false;
}

}  // namespace waypost
