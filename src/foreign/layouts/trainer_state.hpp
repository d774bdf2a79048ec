// The "trainer_state.json" of the Hugging Face Trainer.
#pragma once

#include <array>

#include "foreign/layouts/scan.hpp"
#include "foreign/layouts/survey.hpp"
#include "waypost/value.hpp"

namespace waypost::layouts {

inline constexpr const char* kTrainerStateName = "trainer_state.json";
// A numbered folder with any of these files is a Trainer's checkpoint.
inline constexpr std::array kTrainerSigns = {kTrainerStateName,   "training_args.bin",
                                             "config.json",       "adapter_config.json",
                                             "model.safetensors", "pytorch_model.bin"};

struct TrainerState {
  std::int64_t step = 0;
  std::map<std::int64_t, Metrics> log;  // By step, without timings.
  std::optional<std::string> best;      // The name of its folder.
  // Neither is stored. They follow from where the best value stands in the log.
  std::optional<std::string> metric;
  std::optional<Mode> mode;
  bool awaits_seal = false;  // Waypost's callback was to seal this very save.
};

// These accept the NaN and Infinity that Python writes. They throw DamagedError or LimitError.
Value parse_python_json(std::string_view text);
TrainerState parse_trainer_state(std::string_view text);

// The part of the training state that a file of a checkpoint holds: "model", "optimizer",
// "scheduler", "scaler" or "rng_state". Empty for any other file, such as a tokenizer's.
std::string trainer_entry_of(const std::string& file);

// Counts the files of a checkpoint's folder into `found`, with their problems. Returns whether
// there are weights among them.
bool add_members(Found& found, const Scan& inside, int depth_left = 2);

// The files of one checkpoint's own folder, and what shows that its save did not finish.
Found examine_trainer_checkpoint(const Folder& checkpoint);

}  // namespace waypost::layouts
