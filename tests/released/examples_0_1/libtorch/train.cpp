// Fits a small network to a curve, and goes on from where the run's folder left off, whether this
// program or Python wrote it.
//
//   train FOLDER STEPS [sgd|adam|adamw]
#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <csignal>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <waypost/libtorch.hpp>

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

// A Python model shares its checkpoints if it has the same names, in the same order.
struct Network : nn::Module {
  nn::Linear hidden = register_module("hidden", nn::Linear(nn::LinearOptions(4, 32).bias(false)));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(32));
  nn::Linear head = register_module("head", nn::Linear(32, 1));

  torch::Tensor forward(const torch::Tensor& inputs) { return head(norm(hidden(inputs)).tanh()); }
};

std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& kind, const Network& model) {
  if (kind == "sgd") {
    return std::make_unique<optim::SGD>(model.parameters(), optim::SGDOptions(0.01).momentum(0.9));
  }
  if (kind == "adam") {
    return std::make_unique<optim::Adam>(model.parameters(), optim::AdamOptions(0.01));
  }
  if (kind == "adamw") {
    return std::make_unique<optim::AdamW>(model.parameters(), optim::AdamWOptions(0.01));
  }
  throw std::invalid_argument("the optimizer must be sgd, adam or adamw, not " + kind);
}

void train(const std::string& folder, std::int64_t steps, const std::string& optimizer_kind) {
  Network model;
  const auto optimizer = make_optimizer(optimizer_kind, model);
  const auto batches = at::make_generator<at::CPUGeneratorImpl>(/*seed=*/0);

  waypost::Run run(folder,
                   {.keep = {waypost::Last(2), waypost::Best(1, "loss", waypost::Mode::Min)},
                    .every = {waypost::Every(100)},
                    .stop_on = {SIGINT, SIGTERM}});
  waypost::libtorch::track(run, "model", model);
  waypost::libtorch::track(run, "optimizer", *optimizer, &model);
  waypost::libtorch::track(run, "batches", batches);
  if (const auto checkpoint = run.resume()) {
    std::cout << "Resumed from step " << checkpoint->step << '\n';
  }

  for (std::int64_t step = run.step() + 1; step <= steps && !run.stopping(); ++step) {
    const torch::Tensor inputs = torch::randn({64, 4}, batches);
    const torch::Tensor targets = inputs.sin().sum(1, /*keepdim=*/true);
    const torch::Tensor loss = torch::mse_loss(model.forward(inputs), targets);
    optimizer->zero_grad();
    loss.backward();
    optimizer->step();
    if (run.due(step, /*last=*/step == steps)) {
      run.save(step, {{"loss", loss.item<double>()}});
      std::cout << "Step " << step << ": loss " << loss.item<double>() << '\n';
    }
  }
  run.close();  // Waits for the saves, and throws if one failed.
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3 || argc > 4) {
    std::cerr << "usage: train FOLDER STEPS [sgd|adam|adamw]\n";
    return 2;
  }
  try {
    train(argv[1], std::stoll(argv[2]), argc == 4 ? argv[3] : "adamw");
  } catch (const std::exception& error) {
    std::cerr << "train: " << error.what() << '\n';
    return 1;
  }
}
