#include "ops/drill/entries.hpp"

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <utility>

#include "format/json.hpp"
#include "ops/input.hpp"
#include "ops/tree.hpp"
#include "value/describe.hpp"
#include "value/numbers.hpp"

namespace waypost::drill {
namespace {

// The last part of a dotted name that is not an index.
std::string_view last_name(std::string_view key) {
  key = key.substr(0, key.find_last_not_of(".0123456789") + 1);
  return key.substr(key.rfind('.') + 1);
}

}  // namespace

bool has_word(std::string_view name, std::initializer_list<std::string_view> words) {
  std::string word;
  for (std::size_t i = 0; i <= name.size(); ++i) {
    const int letter = i < name.size() ? static_cast<unsigned char>(name[i]) : 0;
    if (std::isalpha(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
    } else if (std::ranges::find(words, word) != words.end()) {
      return true;
    } else {
      word.clear();
    }
  }
  return false;
}

std::string_view without_rank(std::string_view key) {
  constexpr std::string_view kRanks = "ranks.";
  constexpr std::string_view kDiffering = "differing.entries.";
  const std::size_t end = key.find_first_not_of("0123456789", kRanks.size());
  if (!key.starts_with(kRanks) || end == key.npos || end == kRanks.size() || key[end] != '.') {
    return key;
  }
  key.remove_prefix(end + 1);
  return key.substr(key.starts_with(kDiffering) ? kDiffering.size() : 0);
}

std::string top_name(std::string_view key) {
  key = without_rank(key);
  return std::string(key.substr(0, key.find('.')));
}

std::string generator_name(std::string_view key) {
  const std::size_t start = key.size() - without_rank(key).size() + std::string_view("rng.").size();
  return std::string(key.substr(0, key.find('.', start)));
}

bool is_named_as_clock(std::string_view key) {
  return has_word(
      last_name(key),
      {"time",    "times",   "timestamp", "timing",    "timings",    "clock", "wall",   "walltime",
       "runtime", "elapsed", "duration",  "durations", "sec",        "secs",  "second", "seconds",
       "ms",      "minutes", "hours",     "speed",     "throughput", "date"});
}

Role role_of(const Change& change) {
  const std::string_view key = without_rank(change.key);
  const std::string_view last = last_name(key);
  if (const std::string top = top_name(key); top == "rng" || top == "metrics" || top == "step") {
    return top == "rng" ? Role::GlobalGenerator : top == "step" ? Role::Step : Role::Metric;
  }
  if (is_named_as_clock(key)) {
    return Role::Clock;
  }
  if (has_word(last, {"lr", "lrs"}) || last == "learning_rate" || last == "last_epoch" ||
      last == "_step_count") {
    return Role::LearningRate;
  }
  const std::size_t state = key.find(".state.");
  if (change.dtype && state != key.npos && last == "step") {
    return Role::OptimizerCount;
  }
  if (change.dtype && is_fractional(*change.dtype)) {
    const bool is_optimizer =
        state != key.npos &&
        has_word(key.substr(0, state), {"optimizer", "optimizers", "optim", "opt"});
    return is_optimizer ? Role::OptimizerState : Role::Weights;
  }
  if (last == "num_batches_tracked") {
    return Role::Other;
  }
  if (has_word(key, {"batches", "loader", "dataloader", "sampler", "dataset", "data", "epoch",
                     "position", "pos", "cursor", "offset", "index", "order"}) &&
      !has_word(top_name(key), {"rng", "generator", "random"})) {
    return Role::DataPosition;
  }
  return has_word(key, {"rng", "generator", "gen", "random"}) ? Role::Generator : Role::Other;
}

std::vector<Change> compare_checkpoints(const Path& before, const Path& after) {
  std::vector<Change> changes =
      compare_files(real_file_system(), before, after, std::nullopt, Zeros::Signed).changes;
  std::erase_if(changes, [](const Change& change) {
    return (!change.before || !change.after) && role_of(change) == Role::GlobalGenerator;
  });
  return changes;
}

Outline outline_of_checkpoint(const Path& checkpoint) {
  Input input(real_file_system(), checkpoint, std::nullopt);
  Outline outline;
  std::set<std::string> names;
  for (const Node& node : list_nodes(input.root())) {
    if (node.is_leaf) {
      outline.values.emplace(node.name, value_text(node.value));
      names.insert(top_name(node.name));
    }
  }
  // Only Python's Run notes which entries are tracked.
  const std::string& text = input.reader().index().notes;
  const Value notes = text.empty() ? Value() : parse_json(text, "the notes");
  const auto* facts = notes.get_if<Dict>();
  const Value* tracked = facts == nullptr ? nullptr : facts->find("tracked");
  if (tracked != nullptr && tracked->kind() == Kind::List) {
    for (const Value& name : tracked->as<List>().items) {
      names.erase(name.as_string());
    }
    for (const char* reserved : {"step", "metrics", "rng"}) {
      names.erase(reserved);
    }
    outline.passed_as_state = std::move(names);
  }
  return outline;
}

}  // namespace waypost::drill
