// Fine-tunes a TorchScript image model, with a new head and a weight average. export.py writes the
// model. It learns which way noisy stripes run; replace `batch` with your own data.
#include <CLI/CLI.hpp>
#include <ampengine/ampengine.h>
#include <torch/script.h>

#include <iostream>
#include <numbers>

namespace {

constexpr std::int64_t kClasses = 4;

std::pair<torch::Tensor, torch::Tensor> batch(std::int64_t count, torch::Device device) {
  constexpr std::int64_t kSize = 64;
  const torch::Tensor labels = torch::randint(kClasses, {count});
  const torch::Tensor angles = labels.view({-1, 1, 1, 1}) * (std::numbers::pi / kClasses);
  const torch::Tensor across =
      torch::arange(kSize) * angles.cos() + torch::arange(kSize).unsqueeze(1) * angles.sin();
  const torch::Tensor stripes = (across / 2 + 6 * torch::rand_like(angles)).sin();
  return {(stripes + torch::randn({count, 3, kSize, kSize})).to(device), labels.to(device)};
}

void fine_tune(const std::string& file, const std::string& out, std::int64_t steps) {
  const torch::Device device = ampengine::get_current_device();
  torch::manual_seed(0);
  torch::jit::Module net = torch::jit::load(file);
  torch::jit::Module head = net.attr("fc").toModule();
  head.setattr("weight",
               torch::zeros({kClasses, head.attr("weight").toTensor().size(1)}).requires_grad_());
  head.setattr("bias", torch::zeros(kClasses).requires_grad_());
  net.to(device);

  auto [model, optimizer, criterion] =
      ampengine::initialize(net, ampengine::get_optimizer("adamw", net.parameters(), 1e-3),
                            torch::nn::CrossEntropyLoss(), torch::kBFloat16, {.max_norm = 1});
  optimizer.set_schedule(ampengine::cosine_schedule(/*warmup_steps=*/2, steps));
  optimizer.track_average(0.8);
  model.train();
  for (std::int64_t step = 1; step <= steps; ++step) {
    const auto [images, labels] = batch(16, device);
    optimizer.zero_grad();
    const torch::Tensor loss = criterion(model(images).toTensor(), labels);
    optimizer.backward(loss);
    optimizer.step();
    if (step % 10 == 0) std::cout << "step " << step << "  loss " << loss.item<double>() << '\n';
  }

  const ampengine::AverageScope averaged(optimizer);
  const torch::NoGradGuard no_grad;
  model.eval();
  const auto [images, labels] = batch(200, device);
  const torch::Tensor right = model(images).toTensor().argmax(1).eq(labels);
  std::cout << "accuracy of the average " << right.to(torch::kFloat32).mean().item<double>()
            << '\n';
  ampengine::save_weights(out, model);  // Python's load_state_dict takes it
}

}  // namespace

int main(int argc, char** argv) try {
  std::string file;
  std::string out = "tuned.safetensors";
  std::int64_t steps = 40;
  CLI::App app("Fine-tunes a TorchScript model whose head is named fc.");
  app.add_option("model", file, "The file from export.py")->required()->check(CLI::ExistingFile);
  app.add_option("--out", out, "The averaged weights")->capture_default_str();
  app.add_option("--steps", steps)->check(CLI::PositiveNumber)->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  fine_tune(file, out, steps);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "scripted: " << error.what() << '\n';
  return 1;
}
