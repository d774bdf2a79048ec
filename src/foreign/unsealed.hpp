// The Hugging Face Trainer's folders that have no seal, beside those that have one.
#pragma once

#include "catalog/inventory.hpp"
#include "foreign/layouts/survey.hpp"

namespace waypost {

inline constexpr const char* kTrainerLayout = "huggingface";

// By step. None in a run. Throws IoError.
std::vector<layouts::Found> find_unsealed(const Inventory& inventory);

// One of `entry` and `unsealed` is set.
struct TrainerCandidate {
  std::string name;
  const Entry* entry = nullptr;
  const layouts::Found* unsealed = nullptr;
  std::int64_t step = 0;
  bool left_behind = false;  // Training went on from an earlier step after it was saved.
  bool diverged = false;     // It has, and was not asked for by a rewind.
};

// Newest first, with the damaged in their places. Points into both arguments.
std::vector<TrainerCandidate> trainer_candidates(const Inventory& inventory,
                                                 const std::vector<layouts::Found>& unsealed);

// The name of the first of those that is not known to be damaged.
std::optional<std::string> newest_trainer_name(const Inventory& inventory,
                                               const std::vector<layouts::Found>& unsealed);

}  // namespace waypost
