// LibTorch modules, as Python's state dicts.
#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "waypost/libtorch/checks.hpp"
#include "waypost/run.hpp"

namespace waypost::libtorch {
namespace detail {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

// In Python's order: a module's parameters, its buffers, and then its children.
inline NamedTensors tensors_of(const torch::nn::Module& module) {
  NamedTensors tensors = module.named_parameters(/*recurse=*/false);
  tensors.update(module.named_buffers(/*recurse=*/false));
  for (const auto& child : module.named_children()) {
    for (const auto& each : tensors_of(*child.value())) {
      tensors.insert(child.key() + "." + each.key(), each.value());
    }
  }
  return tensors;
}

// Files that torch.save wrote from a DDP or compiled model have a prefix on every key.
inline void drop_wrapper_prefixes(std::vector<std::string>& keys, const NamedTensors& live) {
  const auto is_foreign = [&](const std::string& key) {
    return !live.contains(key) && (key.starts_with("module.") || key.starts_with("_orig_mod."));
  };
  constexpr int kMostWrappers = 8;
  for (int i = 0; i < kMostWrappers && std::ranges::all_of(keys, is_foreign); ++i) {
    for (std::string& key : keys) {
      key.erase(0, key.find('.') + 1);
    }
  }
}

struct Copy {
  std::string key;
  at::Tensor from;
  at::Tensor to;
};

// Checks `saved` against the module, and changes nothing.
inline std::vector<Copy> plan_copies(const torch::nn::Module& module, const Value& saved,
                                     bool strict) {
  const NamedTensors live = tensors_of(module);
  const auto& entries = saved.as<Dict>().entries;
  std::vector<std::string> keys(entries.size());
  std::ranges::transform(entries, keys.begin(),
                         [](const Dict::Entry& entry) { return entry.first.as_string(); });
  drop_wrapper_prefixes(keys, live);

  std::map<std::string, Value> matched;
  std::vector<std::string> unexpected;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (live.contains(keys[i])) {
      matched[keys[i]] = entries[i].second;
    } else {
      unexpected.push_back(keys[i]);
    }
  }
  std::vector<std::string> missing = live.keys();
  std::erase_if(missing, [&](const std::string& key) { return matched.contains(key); });
  if ((strict || matched.empty()) && !(missing.empty() && unexpected.empty())) {
    throw MismatchError("the file lacks " + some_of(missing) + ", and the model lacks " +
                        some_of(unexpected));
  }
  std::vector<Copy> copies;
  copies.reserve(matched.size());
  for (const auto& [key, value] : matched) {
    copies.push_back({key, fitting(key, value, live[key]), live[key]});
  }
  return copies;
}

}  // namespace detail

// The parameters and buffers, as `to_value` gives them. Tied tensors stay tied.
inline Value state_dict(const torch::nn::Module& module) {
  Dict state;
  state.ordered = true;
  std::map<const void*, Value> converted;  // Two copies from a device would no longer be tied.
  for (const auto& each : detail::tensors_of(module)) {
    Value& value = converted[each.value().unsafeGetTensorImpl()];
    if (value.is_none()) {
      value = to_value(each.value());
    }
    state.entries.emplace_back(each.key(), value);
  }
  return state;
}

// Copies into the module's tensors, which keep their devices and dtypes. Throws MismatchError,
// before anything changes, if a name or a shape differs. Unless `strict`, names that only one side
// has are passed over, but one must match.
inline void load_state_dict(torch::nn::Module& module, const Value& saved, bool strict = true) {
  const auto copies = detail::about("the state dict does not fit the module",
                                    [&] { return detail::plan_copies(module, saved, strict); });
  const at::NoGradGuard no_grad;
  std::vector<std::string> converted;
  for (const detail::Copy& copy : copies) {
    copy.to.copy_(copy.from);
    if (copy.to.scalar_type() != copy.from.scalar_type()) {
      converted.push_back(copy.key);
    }
  }
  if (!converted.empty()) {
    TORCH_WARN("the load is not exact: ", detail::some_of(converted), " changed dtype");
  }
}

// `module` must outlive the run's calls of `save` and `resume`.
inline void track(Run& run, const std::string& name, torch::nn::Module& module) {
  run.track(
      name, [&module] { return state_dict(module); },
      [&module](const Value& saved) { load_state_dict(module, saved); },
      detail::named_check(
          name,
          [&module](const Value& saved) { detail::plan_copies(module, saved, /*strict=*/true); },
          "it and its optimizer"),
      [&module] {
        std::vector<std::string> trained;
        for (const auto& parameter : module.named_parameters()) {
          if (parameter.value().requires_grad()) {
            trained.push_back(parameter.key());
          }
        }
        return trained;
      });
}

}  // namespace waypost::libtorch
