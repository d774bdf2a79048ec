#include "catalog/state/codec.hpp"

#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "catalog/retention/ranking.hpp"
#include "catalog/retention/rules.hpp"
#include "format/version.hpp"
#include "io/crc32.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using Json = nlohmann::json;

// File names are bytes, and JSON holds only Unicode.
std::string escaped(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    const auto code = static_cast<unsigned char>(byte);
    text += code >= 0x80 || byte == '%' ? compose("%{:02X}", code) : std::string(1, byte);
  }
  return text;
}

std::string unescaped(const Json& json) {
  const auto& text = json.get_ref<const std::string&>();
  std::string bytes;
  for (std::size_t at = 0; at < text.size(); ++at) {
    auto code = static_cast<unsigned char>(text[at]);
    if (code == '%' && at + 2 < text.size()) {
      std::from_chars(text.data() + at + 1, text.data() + at + 3, code, 16);
      at += 2;
    }
    bytes += static_cast<char>(code);
  }
  return bytes;
}

// Names from a record are joined to the folder's path, and must stay below it.
std::string local_name(const Json& json) {
  std::string name = unescaped(json);
  const bool escapes =
      name.starts_with('/') || ("/" + name + "/").find("/../") != std::string::npos;
  if (escapes || name == "." || name.find('\0') != std::string::npos) {
    throw UsageError("a name leaves its folder");
  }
  return name;
}

Json metrics_json(const Metrics& metrics) {
  Json json = Json::object();
  for (const auto& [name, value] : metrics) {
    json[name] = std::isfinite(value) ? Json(value)
                                      : Json(std::isnan(value) ? "nan"
                                             : value > 0       ? "inf"
                                                               : "-inf");
  }
  return json;
}

Metrics metrics_from(const Json& json) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Metrics metrics;
  for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
    metrics[name] = !value.is_string() ? value.get<double>()
                    : value == "inf"   ? kInfinity
                    : value == "-inf"  ? -kInfinity
                                       : std::nan("");
  }
  return metrics;
}

Json rules_json(const std::vector<KeepRule>& rules) {
  Json json = Json::array();
  for (const KeepRule& rule : rules) {
    if (const auto* last = std::get_if<Last>(&rule)) {
      json.push_back({{"last", last->n}});
    } else if (const auto* best = std::get_if<Best>(&rule)) {
      const char* mode = mode_text(best->mode);
      json.push_back({{"best", best->n}, {"metric", best->metric}, {"mode", mode}});
    } else if (const auto& every = std::get<Every>(rule); every.steps > 0) {
      json.push_back({{"every_steps", every.steps}});
    } else {
      json.push_back({{"every_seconds", every.time.count()}});
    }
    if (!only_of(rule).empty()) {
      json.back()["only"] = only_of(rule);
    }
  }
  return json;
}

std::vector<KeepRule> rules_from(const Json& json) {
  std::vector<KeepRule> rules;
  for (const Json& rule : json) {
    const auto only = rule.value("only", std::vector<std::string>());
    if (rule.contains("last")) {
      rules.emplace_back(Last(rule.at("last"), only));
    } else if (rule.contains("best")) {
      const Mode mode = rule.at("mode") == "min" ? Mode::Min : Mode::Max;
      rules.emplace_back(Best(rule.at("best"), rule.at("metric"), mode, only));
    } else if (rule.contains("every_steps")) {
      rules.emplace_back(Every(rule.at("every_steps").get<std::int64_t>(), only));
    } else {
      rules.emplace_back(Every(Seconds(rule.at("every_seconds").get<double>()), only));
    }
  }
  return rules;
}

Json convention_json(const Convention& convention) {
  return {{"layout", convention.layout},
          {"ranking", convention.ranking ? rules_json({*convention.ranking}) : Json::array()},
          {"later_step_wins", convention.later_step_wins}};
}

Convention convention_from(const Json& json) {
  Convention convention{json.at("layout"), {}, json.at("later_step_wins")};
  for (const KeepRule& rule : rules_from(json.at("ranking"))) {
    if (const auto* best = std::get_if<Best>(&rule)) {
      convention.ranking = *best;
    }
  }
  return convention;
}

const char* checksum_key(const Member& member) {
  return member.imported ? "tail" : member.has_trailer ? "seal" : "crc";
}

Json ranges_json(const std::vector<CommitRange>& ranges) {
  Json json = Json::array();
  for (const CommitRange& range : ranges) {
    json.push_back({range.first, range.last});
  }
  return json;
}

std::vector<CommitRange> ranges_from(const Json& json) {
  std::vector<CommitRange> ranges;
  for (const Json& range : json) {
    ranges.push_back({range.at(0), range.at(1)});
  }
  return ranges;
}

Json record_json(const Record& record) {
  Json json = {{"run", record.run_id},
               {"name", escaped(record.name)},
               {"commit", record.commit},
               {"parent", record.lineage.parent},
               {"abandoned", ranges_json(record.lineage.abandoned)},
               {"step", record.step},
               {"metrics", metrics_json(record.metrics)},
               {"time_us", record.time_us},
               {"pinned", record.pinned},
               {"rules", rules_json(record.rules)}};
  if (record.nan_at_start) {
    json["nan_at_start"] = record.nan_at_start->text();
  }
  if (record.has_diverged()) {
    json["diverged"] = escaped(record.nan_tensor);
  }
  if (record.is_slim()) {
    json["slim"] = record.slim;
  }
  for (const Member& member : record.members) {
    json["members"].push_back({{"name", escaped(member.name)},
                               {"size", member.size},
                               {checksum_key(member), member.checksum},
                               {"staged", escaped(member.scratch)}});
  }
  return json;
}

Record record_from(const Json& json) {
  Record record;
  record.run_id = json.at("run");
  record.name = local_name(json.at("name"));
  record.commit = json.at("commit");
  record.lineage.parent = json.at("parent");
  record.lineage.abandoned = ranges_from(json.at("abandoned"));
  record.step = json.at("step");
  record.metrics = metrics_from(json.at("metrics"));
  record.time_us = json.at("time_us");
  record.pinned = json.at("pinned");
  record.rules = rules_from(json.at("rules"));
  if (json.contains("nan_at_start")) {
    record.nan_at_start.emplace(json.at("nan_at_start").get<std::string>());
  }
  record.nan_tensor = unescaped(json.value("diverged", Json("")));
  record.slim = json.value("slim", record.slim);
  if (json.contains("members")) {
    for (const Json& member : json.at("members")) {
      Member& decoded = record.members.emplace_back(Member{local_name(member.at("name")),
                                                           member.at("size"),
                                                           {},
                                                           member.contains("seal"),
                                                           local_name(member.at("staged")),
                                                           member.contains("tail")});
      decoded.checksum = member.at(checksum_key(decoded));
    }
  }
  return record;
}

// A folder that has nothing of the second version can still be used by release 0.1.
int version_of(const Json& json) {
  const bool is_new = json.contains("shared") || json.contains("rewound") ||
                      (json.contains("slim") && json.contains("members"));
  return is_new ? kSecondVersion : kFormatVersion;
}

std::string versioned(Json json) {
  json["version"] = version_of(json);
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

template <class Convert>
auto decode(std::string_view text, const Convert& convert) -> decltype(convert(Json())) {
  try {
    const Json json = Json::parse(text);
    if (const int version = json.at("version"); version > version_of(json)) {
      fail<Error>("the run has format version {}; upgrade Waypost to open it", version);
    }
    return convert(json);
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const UsageError&) {
    return std::nullopt;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

}  // namespace

std::string encode(const Record& record) { return versioned(record_json(record)); }

std::string encode(const Settings& settings) {
  Json json = {{"run", settings.run_id},
               {"filename", escaped(settings.filename)},
               {"best_link", escaped(settings.best_link)},
               {"latest_link", escaped(settings.latest_link)},
               {"rules", rules_json(settings.rules)}};
  if (settings.convention != Convention()) {
    json["convention"] = convention_json(settings.convention);
  }
  return versioned(std::move(json));
}

std::string encode(const Event& event) {
  if (event.type == Event::Type::Saved) {
    Json json = {{"saved", record_json(event.record)}, {"size", event.size}};
    if (event.duration_s) {
      json["duration_s"] = *event.duration_s;
    }
    return versioned(std::move(json));
  }
  if (event.type == Event::Type::Rewound) {
    return versioned({{"rewound", event.record.lineage.parent},
                      {"abandoned", ranges_json(event.record.lineage.abandoned)},
                      {"after", event.record.commit},
                      {"order", event.order},
                      {"run", event.record.run_id}});
  }
  if (event.type == Event::Type::Shared) {
    return versioned({{"shared", true}});
  }
  if (event.type == Event::Type::Reported) {
    return versioned({{"reported", event.record.commit},
                      {"order", event.order},
                      {"run", event.record.run_id},
                      {"metrics", metrics_json(event.record.metrics)}});
  }
  return versioned({{"damaged", escaped(event.record.name)},
                    {"order", event.order},
                    {"size", event.size},
                    {"modified_ns", event.modified_ns},
                    {"problem", event.problem}});
}

std::optional<Record> decode_record(std::string_view json) {
  return decode(json, [](const Json& fields) { return std::optional(record_from(fields)); });
}

std::optional<Settings> decode_settings(std::string_view json) {
  return decode(json, [](const Json& fields) {
    return std::optional(Settings{
        fields.at("run"), unescaped(fields.at("filename")), local_name(fields.at("best_link")),
        local_name(fields.at("latest_link")), rules_from(fields.at("rules")),
        fields.contains("convention") ? convention_from(fields.at("convention")) : Convention()});
  });
}

std::optional<Event> decode_event(std::string_view json) {
  return decode(json, [](const Json& fields) {
    Event event;
    event.order = fields.value("order", std::uint64_t{0});
    if (fields.contains("shared")) {
      event.type = Event::Type::Shared;
      return std::optional(std::move(event));
    }
    if (fields.contains("reported")) {
      event.type = Event::Type::Reported;
      event.record.commit = fields.at("reported");
      event.record.run_id = fields.at("run");
      event.record.metrics = metrics_from(fields.at("metrics"));
      return std::optional(std::move(event));
    }
    if (fields.contains("rewound")) {
      event.type = Event::Type::Rewound;
      event.record.lineage = {fields.at("rewound"), ranges_from(fields.at("abandoned"))};
      event.record.commit = fields.at("after");
      event.record.run_id = fields.at("run");
      return std::optional(std::move(event));
    }
    event.size = fields.at("size");
    if (fields.contains("saved")) {
      event.record = record_from(fields.at("saved"));
      if (fields.contains("duration_s")) {
        event.duration_s = fields.at("duration_s").get<double>();
      }
    } else {
      event.type = Event::Type::Damaged;
      event.record.name = local_name(fields.at("damaged"));
      event.modified_ns = fields.at("modified_ns");
      event.problem = fields.at("problem");
    }
    return std::optional(std::move(event));
  });
}

std::string checksummed_line(std::string_view json) {
  return compose("{} {}\n", crc_text(crc32(bytes_of(json))), json);
}

std::string shared_line() { return checksummed_line(encode(Event{Event::Type::Shared, {}})); }

bool is_cut_short(std::string_view line) {
  const std::size_t digits = std::min(line.find_first_not_of("0123456789abcdef"), line.size());
  if (digits != kCrcTextBytes || !line.substr(digits).starts_with(' ')) {
    return digits == line.size() && digits <= kCrcTextBytes;
  }
  const std::string_view json = line.substr(digits + 1);
  // The last key is "version". If its quote is altered, the string runs on to the line's end.
  if (json.find('\0') != json.npos ||
      (json.ends_with('}') && json.find("\"version") != json.npos)) {
    return false;
  }
  try {
    return Json::parse(json).is_discarded();
  } catch (const Json::parse_error& error) {
    return error.byte > json.size();
  } catch (const Json::exception&) {
    return false;
  }
}

std::string_view checked_json(std::string_view line) {
  if (line.size() < kCrcTextBytes + 2 || !line.ends_with('\n')) {
    return {};
  }
  const std::string_view json = line.substr(kCrcTextBytes + 1, line.size() - kCrcTextBytes - 2);
  return line.starts_with(crc_text(crc32(bytes_of(json))) + " ") ? json : std::string_view();
}

}  // namespace waypost
