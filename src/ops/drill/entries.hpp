// The entries of a job's checkpoints, and what each seems to be. Entries have dotted names, as in
// `waypost diff`. Their roles are guessed from names and types.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ops/difference.hpp"

namespace waypost::drill {

enum class Role : std::uint8_t {
  GlobalGenerator,
  Metric,
  Step,
  Clock,  // A time of day, a duration or a speed.
  LearningRate,
  OptimizerCount,  // How many steps an optimizer has taken.
  OptimizerState,
  Weights,  // Any other floating-point tensor.
  Generator,
  DataPosition,
  Other,
};

Role role_of(const Change& change);
bool is_named_as_clock(std::string_view key);  // A metric may be one too.

// Whether a run of letters in `name`, put in lower case, is among `words`.
bool has_word(std::string_view name, std::initializer_list<std::string_view> words);

// Drops the "ranks.1." with which a distributed checkpoint names what one rank saved for itself.
std::string_view without_rank(std::string_view key);
// Returns the tracked name, as in "model" for "model.head.bias".
std::string top_name(std::string_view key);
// For an entry of a global generator, returns the whole generator's name, as in "rng.numpy".
std::string generator_name(std::string_view key);

// Compares bit for bit, but for NaN, which equals any NaN. A global generator that only one side
// has does not count: a save stores those of the packages that are imported, and a resume may
// import more. Throws what `compare_files` does.
std::vector<Change> compare_checkpoints(const Path& before, const Path& after);

// What can be told of a checkpoint without reading its tensors.
struct Outline {
  std::map<std::string, std::string> values;  // Each entry, as `value_text` spells it.
  std::set<std::string> passed_as_state;      // Top-level entries that `resume` does not restore.
};
Outline outline_of_checkpoint(const Path& checkpoint);

}  // namespace waypost::drill
