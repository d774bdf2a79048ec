// Passes files through LibTorch's objects and back, for test_libtorch.py to compare.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/optim/rmsprop.h>

#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>
#include <waypost/libtorch.hpp>

#include "libtorch_api.hpp"

namespace {

namespace optim = torch::optim;
namespace libtorch = waypost::libtorch;
using Arguments = std::vector<std::string>;

// Has nesting, a buffer, a tie, an absent parameter, and two parameters of one shape.
struct Model : torch::nn::Module {
  std::shared_ptr<Module> inner = register_module("inner", std::make_shared<Module>());
  at::Tensor first = register_parameter("first", torch::ones({2, 3}));
  at::Tensor second = register_parameter("second", torch::ones({2, 3}));
  at::Tensor absent = register_parameter("absent", {}, /*requires_grad=*/false);
  at::Tensor count = register_buffer("count", torch::ones({}, torch::kInt64));
  at::Tensor bias = inner->register_parameter("bias", torch::ones({3}));
  at::Tensor tied = inner->register_parameter("tied", first);
};

std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& kind, const Model& model) {
  std::vector<optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector{model.first, model.second});
  groups.emplace_back(std::vector{model.bias});
  if (kind == "SGD") {
    return std::make_unique<optim::SGD>(groups, optim::SGDOptions(1));
  }
  if (kind == "Adam") {
    return std::make_unique<optim::Adam>(groups);
  }
  if (kind == "AdamW") {
    return std::make_unique<optim::AdamW>(groups);
  }
  return std::make_unique<optim::RMSprop>(groups);
}

// FOLDER OPTIMIZER [SKIPPED...]. Saves what the objects hold after a resume, even a refused one.
void resume(const Arguments& args) {
  Model model;
  const auto optimizer = make_optimizer(args.at(1), model);
  waypost::Run run(args.at(0));
  libtorch::track(run, "model", model);
  libtorch::track(run, "optimizer", *optimizer, &model);
  libtorch::track(run, "batches", at::make_generator<at::CPUGeneratorImpl>());
  const auto save = [&] { run.save(run.latest().value().step + 1, {}, {.wait = true}); };
  try {
    run.resume(waypost::Which::Latest, {.skip = {args.begin() + 2, args.end()}});
  } catch (const waypost::MismatchError&) {
    save();
    throw;
  }
  save();
}

// IN OUT strict|lenient
void load(const Arguments& args) {
  Model model;
  libtorch::load_state_dict(model, waypost::load(args.at(0)), args.at(2) == "strict");
  waypost::save(libtorch::state_dict(model), args.at(1));
}

// IN OUT. Each tensor of a list becomes itself, LibTorch's copy of it, and whether it was shared.
void tensors(const Arguments& args) {
  waypost::List results;
  const waypost::Value loaded = waypost::load(args.at(0));
  for (const waypost::Value& value : loaded.as<waypost::List>().items) {
    const at::Tensor tensor = libtorch::to_tensor(value);
    const waypost::Value back = libtorch::to_value(tensor);
    const bool shared = back.as<waypost::Tensor>().data() == value.as<waypost::Tensor>().data();
    results.items.emplace_back(waypost::Tuple{{back, libtorch::to_value(tensor.clone()), shared}});
  }
  waypost::save(results, args.at(1));
}

// Prints the message with which `call` is refused, as one line.
template <class Call>
void print_refusal(const Call& call) {
  try {
    call();
    std::cout << "not refused\n";
  } catch (const waypost::Error& error) {
    std::cout << error.what() << '\n';
  }
}

// OUT. Prints why each of some values is refused, and saves what the advice makes of them.
void mend_values(const Arguments& args) {
  const at::Tensor eye = at::eye(2);
  const at::Tensor sparse = eye.to_sparse();
  const at::Tensor quantized = at::quantize_per_tensor(eye, 0.5, 0, at::kQInt8);
  const at::Tensor narrow = eye.to(at::kByte).view(at::kUInt4);
  const at::Tensor meta = at::empty({2, 2}, at::kMeta);
  const std::vector<std::pair<at::Tensor, at::Tensor>> cases = {
      {at::Tensor(), eye},
      {meta, at::empty_like(meta, at::kCPU).copy_(eye)},
      {sparse, sparse.to_dense()},
      {quantized, quantized.dequantize()},
      {narrow, narrow.view(at::kByte)}};
  waypost::List results;
  for (const auto& each : cases) {
    print_refusal([&] { libtorch::to_value(each.first); });
    results.items.push_back(libtorch::to_value(each.second));
  }

  const auto dtype = waypost::DType::Float32;
  print_refusal([&] { libtorch::to_tensor(waypost::Tensor::view(nullptr, dtype, {2})); });
  results.items.push_back(
      libtorch::to_value(libtorch::to_tensor(waypost::Tensor::zeros(dtype, {2}))));

  const waypost::Value transposed = libtorch::to_value(at::arange(4.0F).view({2, 2}).t());
  print_refusal([&] { transposed.as<waypost::Tensor>().elements<float>(); });
  results.items.emplace_back(transposed.as<waypost::Tensor>().clone().elements<float>()[1]);

  print_refusal([&] { waypost::save("\xff", args.at(0)); });
  results.items.emplace_back(waypost::Bytes{"\xff"});
  waypost::save(results, args.at(0));
}

// FOLDER. Prints why two optimizers are refused, and saves and resumes them as advised.
void mend_optimizers(const Arguments& args) {
  Model model;
  const auto sgd = make_optimizer("SGD", model);
  const auto other = make_optimizer("RMSprop", model);
  print_refusal([&] {
    waypost::Run run(args.at(0));
    libtorch::track(run, "sgd", *sgd, model.inner.get());
    run.save(1, {}, {.wait = true});
  });
  waypost::Run run(args.at(0));
  libtorch::track(run, "with_all", *sgd, &model);
  libtorch::track(run, "with_none", *sgd);
  print_refusal([&] { libtorch::track(run, "other", *other); });
  optim::OptimizerOptions& options = other->param_groups().front().options();
  run.track(
      "other", [&] { return waypost::Value(options.get_lr()); },
      [&](const waypost::Value& saved) { options.set_lr(saved.as_float()); });
  options.set_lr(0.25);
  run.save(1, {}, {.wait = true});
  options.set_lr(1);
  run.resume();
  run.save(2, {}, {.wait = true});
}

// The blocks of docs/libtorch.md, which the test writes into manual.inc, and then a save.
void manual(const Arguments& /*args*/) {
  const auto model = std::make_shared<Model>();
  const auto owned = make_optimizer("SGD", *model);
  optim::Optimizer& optimizer = *owned;
#include "manual.inc"
  run.save(run.step() + 1, {}, {.wait = true});
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(const Arguments&)> commands = {
      {"resume", resume},           {"load", load},
      {"tensors", tensors},         {"manual", manual},
      {"mend-values", mend_values}, {"mend-optimizers", mend_optimizers}};
  try {
    commands.at(argv[1])({argv + 2, argv + argc});
  } catch (const waypost::MismatchError& error) {
    std::cerr << "MismatchError: " << error.what() << '\n';
    return 1;
  } catch (const waypost::UsageError& error) {
    std::cerr << "UsageError: " << error.what() << '\n';
    return 1;
  }
}
