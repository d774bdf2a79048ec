#include "foreign/layouts/trainer_state.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/names.hpp"
#include "format/json.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost::layouts {
namespace {

constexpr std::array<std::string_view, 3> kNonFinite = {"NaN", "Infinity", "-Infinity"};

// Turns those words into strings that start with a NUL, which makes the text JSON.
std::string quote_non_finite(std::string_view text) {
  std::string json;
  bool in_string = false;
  while (!text.empty()) {
    const auto* word =
        in_string ? kNonFinite.end()
                  : std::find_if(kNonFinite.begin(), kNonFinite.end(),
                                 [&](std::string_view known) { return text.starts_with(known); });
    if (word != kNonFinite.end()) {
      json += compose("\"\\u0000{}\"", *word);
      text.remove_prefix(word->size());
      continue;
    }
    in_string = in_string != (text[0] == '"');
    const std::string_view piece = text.substr(0, text[0] == '\\' ? 2 : 1);
    json += piece;
    text.remove_prefix(piece.size());
  }
  return json;
}

std::optional<double> number_in(const Value& value) {
  const bool numeric = value.kind() == Kind::Int || value.kind() == Kind::Float;
  return numeric ? std::optional(value.as_float()) : std::nullopt;
}

bool is_metric(std::string_view key) {
  return key != "step" && key != "total_flos" && !key.ends_with("_runtime") &&
         !key.ends_with("_per_second") && !key.ends_with("_preparation_time");
}

void add_log_line(TrainerState& state, const Value& line) {
  const Value step = entry_of(line, "step");
  if (step.kind() != Kind::Int) {
    return;
  }
  for (const auto& [key, value] : line.as<Dict>().entries) {
    if (const auto number = number_in(value); number && is_metric(key.as_string())) {
      // The first counts: an evaluation after training may be of the best model, at the last step.
      state.log[step.as_int()].emplace(key.as_string(), *number);
    }
  }
}

void infer_ranking(TrainerState& state, double best_value) {
  std::set<std::string> names;
  for (const auto& line : state.log) {
    for (const auto& [name, value] : line.second) {
      if (value == best_value && (name.starts_with("eval_") || name == "loss")) {
        names.insert(name);
      }
    }
  }
  if (names.size() != 1) {
    return;
  }
  state.metric = *names.begin();
  bool lower = false;
  bool higher = false;
  for (const auto& line : state.log) {
    if (const auto value = line.second.find(*names.begin()); value != line.second.end()) {
      lower = lower || value->second < best_value;
      higher = higher || value->second > best_value;
    }
  }
  if (lower != higher) {
    state.mode = lower ? Mode::Max : Mode::Min;
  }
}

}  // namespace

Value parse_python_json(std::string_view text) {
  Value json = parse_json(quote_non_finite(text), quote(kTrainerStateName));
  walk(json, [](const Value& node, const KeyPath& /*path*/) {
    for_each_child(node, [](Value& child, const Value& /*key*/) {
      if (child.kind() == Kind::String && child.as_string().starts_with('\0')) {
        const auto number = parse_number(std::string_view(child.as_string()).substr(1));
        child = number ? Value(*number) : child;
      }
    });
  });
  return json;
}

TrainerState parse_trainer_state(std::string_view text) {
  const Value json = parse_python_json(text);
  const Value step = entry_of(json, "global_step");
  if (step.kind() != Kind::Int) {
    throw DamagedError("'trainer_state.json' has no global_step");
  }
  TrainerState state;
  state.step = step.as_int();
  // With the step, since a Trainer without the callback carries the entry on after a resume.
  const Value marked =
      entry_of(entry_of(entry_of(json, "stateful_callbacks"), "SealCheckpoints"), "step");
  state.awaits_seal = marked.kind() == Kind::Int && marked.as_int() == state.step;
  const Value log = entry_of(json, "log_history");
  if (const auto* lines = log.get_if<List>()) {
    for (const Value& line : lines->items) {
      add_log_line(state, line);
    }
  }
  // The rest of the path is that of the machine that trained.
  if (const Value best = entry_of(json, "best_model_checkpoint"); best.kind() == Kind::String) {
    state.best = leaf_of(best.as_string());
  }
  if (const auto best_value = number_in(entry_of(json, "best_metric"))) {
    infer_ranking(state, *best_value);
  }
  return state;
}

}  // namespace waypost::layouts
