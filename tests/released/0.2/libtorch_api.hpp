// What Waypost 0.2 has for LibTorch, as in cpp_api.cpp. The LibTorch tests compile this file.
#pragma once

#include <waypost/libtorch.hpp>

namespace released_0_2 {

inline void libtorch(waypost::Run& run, torch::nn::Module& module,
                     torch::optim::Optimizer& optimizer, const at::Generator& generator) {
  using namespace waypost::libtorch;
  const at::Tensor tensor = to_tensor(to_value(at::Tensor()));
  const waypost::Value state = state_dict(module);
  load_state_dict(module, state);
  load_state_dict(module, state, false);
  track(run, "model", module);
  track(run, "optimizer", optimizer);
  track(run, "named", optimizer, &module);
  track(run, "generator", generator);
}

}  // namespace released_0_2
