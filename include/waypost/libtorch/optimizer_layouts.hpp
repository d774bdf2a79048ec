// How Python spells the options and the state of each optimizer. Not part of the API.
#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "waypost/libtorch/checks.hpp"

namespace waypost::libtorch::detail {

// Python takes a tensor for most numbers.
inline double to_number(const Value& value) {
  const auto* tensor = value.get_if<Tensor>();
  return tensor != nullptr && tensor->element_count() == 1 ? to_tensor(value).item<double>()
                                                           : value.as_float();
}

inline double number_at(const Value& dict, const char* key) {
  const Value& value = dict.at(key);
  return about(in_quotes(key), [&] { return to_number(value); });
}

inline bool flag_at(const Value& dict, const char* key) {
  const Value& value = dict.at(key);
  return value.kind() == Kind::Bool ? value.as_bool() : number_at(dict, key) != 0;
}

inline const std::vector<Value>& items_at(const Value& dict, const char* key) {
  const Value& value = dict.at(key);
  if (const auto* tuple = value.get_if<Tuple>()) {
    return tuple->items;
  }
  if (const auto* list = value.get_if<List>()) {
    return list->items;
  }
  throw MismatchError(in_quotes(key) + " is not a list");
}

inline bool has(const Value& dict, const char* key) {
  const Value* value = dict.as<Dict>().find(key);
  return value != nullptr && !value->is_none();
}

// Each layout writes and reads the options of a group, and the state of a parameter. The state that
// is read shares the file's memory until it is restored.
struct SgdLayout {
  using Options = torch::optim::SGDOptions;
  using State = torch::optim::SGDParamState;
  static constexpr const char* kName = "SGD";
  static constexpr const char* kTellingKey = "dampening";  // No other optimizer has it.

  static Dict write_options(const Options& options) {
    return {{"lr", options.lr()},
            {"momentum", options.momentum()},
            {"dampening", options.dampening()},
            {"weight_decay", options.weight_decay()},
            {"nesterov", options.nesterov()}};
  }

  static Options read_options(const Value& group) {
    return Options(number_at(group, "lr"))
        .momentum(number_at(group, "momentum"))
        .dampening(number_at(group, "dampening"))
        .weight_decay(number_at(group, "weight_decay"))
        .nesterov(flag_at(group, "nesterov"));
  }

  static Dict write_state(const State& state) {
    return {{"momentum_buffer", to_value(state.momentum_buffer())}};
  }

  static std::optional<State> read_state(const Value& saved, const Options& /*options*/,
                                         const at::Tensor& parameter) {
    if (!has(saved, "momentum_buffer")) {  // Older versions of torch write None.
      return std::nullopt;
    }
    return State().momentum_buffer(
        fitting("momentum_buffer", saved.at("momentum_buffer"), parameter));
  }

  static std::vector<at::Tensor*> tensors(State& state) { return {&state.momentum_buffer()}; }
};

template <bool kDecoupled>
struct AdamLayout {
  using Options =
      std::conditional_t<kDecoupled, torch::optim::AdamWOptions, torch::optim::AdamOptions>;
  using State =
      std::conditional_t<kDecoupled, torch::optim::AdamWParamState, torch::optim::AdamParamState>;
  static constexpr const char* kName = kDecoupled ? "AdamW" : "Adam";
  static constexpr const char* kTellingKey = "amsgrad";

  static Dict write_options(const Options& options) {
    return {{"lr", options.lr()},
            {"betas", Tuple{{std::get<0>(options.betas()), std::get<1>(options.betas())}}},
            {"eps", options.eps()},
            {"weight_decay", options.weight_decay()},
            {"amsgrad", options.amsgrad()},
            {"decoupled_weight_decay", kDecoupled}};
  }

  static Options read_options(const Value& group) {
    if (has(group, "decoupled_weight_decay") &&
        flag_at(group, "decoupled_weight_decay") != kDecoupled) {
      throw MismatchError(
          c10::str("it was ", AdamLayout<!kDecoupled>::kName, " and is now ", kName));
    }
    const std::vector<Value>& betas = items_at(group, "betas");
    if (betas.size() != 2) {
      throw MismatchError("'betas' is not a pair");
    }
    return Options(number_at(group, "lr"))
        .betas({to_number(betas[0]), to_number(betas[1])})
        .eps(number_at(group, "eps"))
        .weight_decay(number_at(group, "weight_decay"))
        .amsgrad(flag_at(group, "amsgrad"));
  }

  static Dict write_state(const State& state) {
    Dict saved{{"step", to_value(at::scalar_tensor(state.step(), at::kFloat))},
               {"exp_avg", to_value(state.exp_avg())},
               {"exp_avg_sq", to_value(state.exp_avg_sq())}};
    if (state.max_exp_avg_sq().defined()) {
      saved.set("max_exp_avg_sq", to_value(state.max_exp_avg_sq()));
    }
    return saved;
  }

  static std::optional<State> read_state(const Value& saved, const Options& options,
                                         const at::Tensor& parameter) {
    if (saved.as<Dict>().entries.empty()) {
      return std::nullopt;
    }
    const double step = number_at(saved, "step");
    if (!(step >= 0 && step < 0x1p63)) {
      throw MismatchError(c10::str("'step' is ", step, ", which is no count"));
    }
    const auto moment = [&](const char* key) { return fitting(key, saved.at(key), parameter); };
    State state;
    state.step(static_cast<std::int64_t>(step));
    state.exp_avg(moment("exp_avg")).exp_avg_sq(moment("exp_avg_sq"));
    if (options.amsgrad() || has(saved, "max_exp_avg_sq")) {
      state.max_exp_avg_sq(moment("max_exp_avg_sq"));
    }
    return state;
  }

  static std::vector<at::Tensor*> tensors(State& state) {
    return {&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()};
  }
};

}  // namespace waypost::libtorch::detail
