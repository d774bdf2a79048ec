// The "trainer_state.json" of the Hugging Face Trainer.
#pragma once

#include "foreign/layouts/survey.hpp"
#include "waypost/value.hpp"

namespace waypost::layouts {

inline constexpr const char* kTrainerStateName = "trainer_state.json";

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

// The files of one checkpoint's own folder, and what shows that its save did not finish.
Found examine_trainer_checkpoint(const Folder& checkpoint);

}  // namespace waypost::layouts
