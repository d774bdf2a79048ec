// The "trainer_state.json" of the Hugging Face Trainer.
#pragma once

#include "catalog/layouts/survey.hpp"

namespace waypost::layouts {

struct TrainerState {
  std::int64_t step = 0;
  std::map<std::int64_t, Metrics> log;  // By step, without timings.
  std::optional<std::string> best;      // The name of its folder.
  // Neither is stored. They follow from where the best value stands in the log.
  std::optional<std::string> metric;
  std::optional<Mode> mode;
  bool awaits_seal = false;  // Waypost's callback was to seal this very save.
};

// Accepts the NaN and Infinity that Python writes. Throws DamagedError or LimitError.
TrainerState parse_trainer_state(std::string_view text);

}  // namespace waypost::layouts
