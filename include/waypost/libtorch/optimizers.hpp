// LibTorch's SGD, Adam and AdamW, as the state dicts of Python's.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "waypost/libtorch/optimizer_layouts.hpp"
#include "waypost/run.hpp"

namespace waypost::libtorch {
namespace detail {

template <class Layout>
class TrackedOptimizer {
 public:
  // `module` may be null.
  TrackedOptimizer(torch::optim::Optimizer& optimizer, const torch::nn::Module* module)
      : optimizer_(optimizer), module_(module) {}

  Value save() const {
    Dict states;
    List groups;
    std::int64_t position = 0;
    for (const Group& group : optimizer_.param_groups()) {
      List positions;
      for (const at::Tensor& parameter : group.params()) {
        const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (found != optimizer_.state().end()) {
          states.entries.emplace_back(
              position, Layout::write_state(static_cast<const State&>(*found->second)));
        }
        positions.items.emplace_back(position++);
      }
      groups.items.emplace_back(write_group(groups.items.size(), std::move(positions)));
    }
    return Dict{{"state", std::move(states)}, {"param_groups", std::move(groups)}};
  }

  void check(const Value& saved) const { read(saved); }

  void restore(const Value& saved) {
    Contents contents = read(saved);
    optimizer_.state().clear();
    for (auto& [parameter, state] : contents.states) {
      for (at::Tensor* tensor : Layout::tensors(state)) {
        if (tensor->defined()) {
          *tensor = at::empty_like(parameter).copy_(*tensor);
        }
      }
      optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::make_unique<State>(state);
    }
    for (std::size_t i = 0; i < contents.options.size(); ++i) {
      static_cast<Options&>(optimizer_.param_groups()[i].options()) = contents.options[i];
    }
    restored_groups_ = items_at(saved, "param_groups");
  }

 private:
  using Group = torch::optim::OptimizerParamGroup;
  using Options = typename Layout::Options;
  using State = typename Layout::State;

  struct Contents {
    std::vector<Options> options;                      // Of each group.
    std::vector<std::pair<at::Tensor, State>> states;  // Of the parameters that have one.
  };

  Dict write_group(std::size_t index, List positions) const {
    const Group& group = optimizer_.param_groups()[index];
    // Keys that mean nothing here, such as a scheduler's `initial_lr`, go back to Python.
    Dict saved = index < restored_groups_.size() ? restored_groups_[index].as<Dict>() : Dict();
    const Dict options = Layout::write_options(static_cast<const Options&>(group.options()));
    for (const auto& [key, value] : options.entries) {
      saved.set(key, value);
    }
    // Python fills in the keys that only choose an implementation.
    saved.set("maximize", false);
    saved.set("params", std::move(positions));
    if (module_ != nullptr) {
      const std::vector<std::string> names = names_in(group);
      saved.set("param_names", List{std::vector<Value>(names.begin(), names.end())});
    }
    return saved;
  }

  // Checks `saved` against the optimizer, and changes nothing.
  Contents read(const Value& saved) const {
    const std::vector<Value>& groups = items_at(saved, "param_groups");
    if (groups.size() != optimizer_.param_groups().size()) {
      throw MismatchError(c10::str("the number of groups is ", groups.size(), " in the file and ",
                                   optimizer_.param_groups().size(), " here"));
    }
    std::map<std::int64_t, Value> states;
    for (const auto& [position, state] : saved.at("state").as<Dict>().entries) {
      states[position.as_int()] = state;
    }
    Contents contents;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      about(c10::str("group ", i),
            [&] { read_group(groups[i], states, optimizer_.param_groups()[i], contents); });
    }
    return contents;
  }

  void read_group(const Value& saved, const std::map<std::int64_t, Value>& states,
                  const Group& group, Contents& contents) const {
    if (!has(saved, Layout::kTellingKey)) {
      throw MismatchError(c10::str("it was saved by another optimizer than ", Layout::kName));
    }
    if (has(saved, "maximize") && flag_at(saved, "maximize")) {
      throw MismatchError(
          "it has maximize=True, which LibTorch lacks; negate the loss, and save it again with "
          "maximize=False");
    }
    const Options& options = contents.options.emplace_back(Layout::read_options(saved));
    const std::vector<Value>& positions = items_at(saved, "params");
    if (positions.size() != group.params().size()) {
      throw MismatchError(c10::str("the number of parameters is ", positions.size(),
                                   " in the file and ", group.params().size(), " here"));
    }
    if (module_ != nullptr && has(saved, "param_names")) {
      check_names(items_at(saved, "param_names"), names_in(group));
    }
    for (std::size_t i = 0; i < positions.size(); ++i) {
      const auto found = states.find(positions[i].as_int());
      if (found == states.end()) {
        continue;
      }
      const at::Tensor& parameter = group.params()[i];
      const auto state = about(c10::str("parameter ", i), [&] {
        return Layout::read_state(found->second, options, parameter);
      });
      if (state) {
        contents.states.emplace_back(parameter, *state);
      }
    }
  }

  static void check_names(const std::vector<Value>& saved, const std::vector<std::string>& live) {
    for (std::size_t i = 0; i < std::min(saved.size(), live.size()); ++i) {
      if (saved[i].as_string() != live[i]) {
        throw MismatchError(c10::str("parameter ", i, " was ", in_quotes(saved[i].as_string()),
                                     " and is now ", in_quotes(live[i]),
                                     ", so it would get another's state"));
      }
    }
  }

  std::vector<std::string> names_in(const Group& group) const {
    std::map<const void*, std::string> known;  // A tied one has its first name, as in Python.
    for (const auto& each : module_->named_parameters()) {
      known.emplace(each.value().unsafeGetTensorImpl(), each.key());
    }
    std::vector<std::string> names;
    for (const at::Tensor& parameter : group.params()) {
      const auto found = known.find(parameter.unsafeGetTensorImpl());
      if (found == known.end()) {
        throw UsageError(
            "the optimizer has a parameter that the module lacks; track it with a module that "
            "holds them all, or with none");
      }
      names.push_back(found->second);
    }
    return names;
  }

  torch::optim::Optimizer& optimizer_;
  const torch::nn::Module* module_;
  std::vector<Value> restored_groups_;
};

template <class Layout>
void track_as(Run& run, const std::string& name, torch::optim::Optimizer& optimizer,
              const torch::nn::Module* module) {
  const auto tracked = std::make_shared<TrackedOptimizer<Layout>>(optimizer, module);
  run.track(
      name, [tracked] { return tracked->save(); },
      [tracked](const Value& saved) { tracked->restore(saved); },
      named_check(name, [tracked](const Value& saved) { tracked->check(saved); }));
}

}  // namespace detail

// Tracks the options and state of an SGD, Adam or AdamW; throws UsageError for any other. State
// loads by position, so pass the parameters' `module` to have their names saved and checked.
// Both must outlive the run's calls of `save` and `resume`.
inline void track(Run& run, const std::string& name, torch::optim::Optimizer& optimizer,
                  const torch::nn::Module* module = nullptr) {
  if (dynamic_cast<torch::optim::SGD*>(&optimizer) != nullptr) {
    detail::track_as<detail::SgdLayout>(run, name, optimizer, module);
  } else if (dynamic_cast<torch::optim::Adam*>(&optimizer) != nullptr) {
    detail::track_as<detail::AdamLayout<false>>(run, name, optimizer, module);
  } else if (dynamic_cast<torch::optim::AdamW*>(&optimizer) != nullptr) {
    detail::track_as<detail::AdamLayout<true>>(run, name, optimizer, module);
  } else {
    throw UsageError(detail::in_quotes(name) +
                     " is not an SGD, Adam or AdamW; give Run::track your own callbacks for it");
  }
}

}  // namespace waypost::libtorch
