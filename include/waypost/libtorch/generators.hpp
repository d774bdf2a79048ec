// LibTorch's random generators, as the state that Python's torch.Generator has.
#pragma once

#include <mutex>
#include <string>

#include "waypost/libtorch/checks.hpp"
#include "waypost/run.hpp"

namespace waypost::libtorch {

// Dropout and `torch::rand` draw from `at::globalContext().defaultGenerator(device)`.
inline void track(Run& run, const std::string& name, at::Generator generator) {
  const auto save = [generator]() mutable {
    const std::lock_guard lock(generator.mutex());
    return to_value(generator.get_state());
  };
  const auto restore = [](at::Generator target, const Value& saved) {
    const std::lock_guard lock(target.mutex());
    try {
      target.set_state(to_tensor(saved).contiguous());
    } catch (const c10::Error&) {
      throw MismatchError("the file holds no state of a " + target.device().str() + " generator");
    }
  };
  run.track(
      name, save, [=](const Value& saved) { restore(generator, saved); },
      detail::named_check(name, [=](const Value& saved) { restore(generator.clone(), saved); }));
}

}  // namespace waypost::libtorch
