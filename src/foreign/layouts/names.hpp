// What the names of checkpoint files say.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "waypost/checkpoint.hpp"

namespace waypost::layouts {

// The entries under which other programs keep their step, in order of preference.
inline constexpr std::array kStepEntries = {"step",          "global_step", "steps",
                                            "training_step", "iteration",   "iter",
                                            "iter_num",      "num_updates", "epoch"};

// Lightning and Accelerate save in this subfolder of the one that they are given.
inline constexpr const char* kCheckpointsFolder = "checkpoints";

// The whole of `text`: digits only, or a float as Python prints it.
std::optional<std::int64_t> parse_step(std::string_view text);
std::optional<double> parse_number(std::string_view text);

// What lies between the two, if `name` has both.
std::optional<std::string_view> between(std::string_view name, std::string_view prefix,
                                        std::string_view suffix);

// The last part of a path, which may have been written on Windows.
std::string_view leaf_of(std::string_view path);

// As in "epoch=3-val_loss=0.25.ckpt".
Metrics named_numbers(std::string_view name);

// As in "iter_500_ema.pt", "model-500.pt" and "500.pt", but not "resnet50.pt".
std::optional<std::int64_t> step_in_name(std::string_view name);

// Of a Trainer's folder, as in "checkpoint-500".
std::optional<std::int64_t> trainer_step(std::string_view name);

// Whether "best", or "last" or "latest", is a word of the name.
bool names_the_best(std::string_view name);
bool names_the_latest(std::string_view name);

}  // namespace waypost::layouts
