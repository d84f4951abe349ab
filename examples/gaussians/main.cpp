// Fits 2-D Gaussians to a picture, as Gaussian splatting does in 3-D: an optimizer for each kind of
// parameter, and rows that are split and pruned during training. Run it again to resume.
#include <CLI/CLI.hpp>
#include <ampengine/ampengine.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

constexpr std::int64_t kSize = 64;
constexpr std::int64_t kStepsBetweenSplits = 25;
constexpr std::int64_t kMostGaussians = 300;

/// [pixels, 2], from 0 to 1.
torch::Tensor pixel_centres(torch::Device device) {
  const torch::Tensor line = (torch::arange(kSize, device) + 0.5) / kSize;
  return torch::cartesian_prod({line, line});
}

/// A ring and a square on a gradient, as [pixels, 3].
torch::Tensor draw_picture(const torch::Tensor& pixels) {
  const torch::Tensor ring = ((pixels - 0.4).norm(2, 1) - 0.25).abs().lt(0.06);
  const torch::Tensor square = (pixels - 0.75).abs().amax(1).lt(0.14);
  return torch::stack({ring * 0.9, square * 0.8, pixels.select(1, 1) * 0.6}, 1);
}

void write_picture(const std::filesystem::path& file, const torch::Tensor& picture) {
  const torch::Tensor bytes =
      (picture.clamp(0, 1) * 255).round().to(torch::kCPU, torch::kByte).contiguous();
  std::ofstream stream(file, std::ios::binary);
  stream << "P6\n" << kSize << ' ' << kSize << "\n255\n";
  if (!stream.write(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel()).flush())
    throw std::runtime_error("cannot write " + file.string());
}

struct Gaussians : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& pixels) const {
    const torch::Tensor distances = (pixels.unsqueeze(1) - centres) / log_sizes.exp();
    return (-0.5 * distances.square().sum(2)).clamp_min(-30).exp().mm(colours);
  }

  torch::Tensor centres = register_parameter("centres", torch::rand({24, 2}));
  torch::Tensor log_sizes = register_parameter("log_sizes", torch::full({24, 2}, -2.3));
  torch::Tensor colours = register_parameter("colours", torch::zeros({24, 3}));
};

/// Replaces the Gaussians that are pulled hardest by two smaller ones, and drops the faint ones.
void split_and_prune(const Gaussians& scene, ampengine::AMPOptimizer& optimizer) {
  const torch::NoGradGuard no_grad;
  const std::int64_t count = scene.centres.size(0);
  const torch::Tensor pulls = scene.centres.grad().norm(2, 1);
  const torch::Tensor split = std::get<1>(pulls.topk(std::min(count / 3, kMostGaussians - count)));
  const torch::Tensor parents = split.repeat(2);
  const torch::Tensor sizes = scene.log_sizes.index({parents});
  const torch::Tensor keep = scene.colours.abs().amax(1).gt(0.02).index_fill(0, split, false);
  for (const auto& [parameter, children] :
       {std::pair{scene.centres,
                  scene.centres.index({parents}) + torch::randn_like(sizes) * sizes.exp() / 2},
        {scene.log_sizes, sizes - 0.35},
        {scene.colours, scene.colours.index({parents})}}) {
    optimizer.keep_rows(parameter, keep);
    optimizer.append_rows(parameter, children);
  }
}

void fit(const std::filesystem::path& folder, std::int64_t steps) {
  torch::manual_seed(0);
  const auto scene = std::make_shared<Gaussians>();
  scene->to(ampengine::get_current_device());
  const torch::Tensor pixels = pixel_centres(scene->centres.device());
  const torch::Tensor picture = draw_picture(pixels);
  const auto adam = [](const torch::Tensor& parameter, double lr) {
    return ampengine::get_optimizer("adam", {parameter}, lr);
  };
  const auto joined = ampengine::join_optimizers(
      adam(scene->centres, 5e-3), adam(scene->log_sizes, 3e-2), adam(scene->colours, 2e-2));
  auto [model, optimizer, criterion] =
      ampengine::initialize(scene, joined, torch::nn::MSELoss(), torch::kBFloat16);
  optimizer.set_schedule(
      ampengine::custom_schedule(1000, [](std::int64_t step) { return std::pow(0.997, step); }));

  const std::filesystem::path checkpoint = folder / "checkpoint.safetensors";
  create_directories(folder);
  std::int64_t step = exists(checkpoint) ? ampengine::load_checkpoint(checkpoint, model, optimizer,
                                                                      {.resize = true})
                                         : 0;
  std::cout << "starting at step " << step << " with " << scene->centres.size(0) << " Gaussians\n";
  while (step < steps) {
    optimizer.zero_grad();
    const torch::Tensor loss = criterion(model(pixels), picture);
    optimizer.backward(loss);
    optimizer.step();
    if (++step % kStepsBetweenSplits != 0) continue;
    if (scene->centres.size(0) < kMostGaussians * 9 / 10) split_and_prune(*scene, optimizer);
    ampengine::save_checkpoint(checkpoint, step, model, optimizer);
    std::cout << "step " << step << "  loss " << loss.item<double>() << "  Gaussians "
              << scene->centres.size(0) << '\n';
  }
  write_picture(folder / "target.ppm", picture);
  write_picture(folder / "fitted.ppm", scene->forward(pixels).detach());
}

}  // namespace

int main(int argc, char** argv) try {
  std::string folder = "runs/gaussians";
  std::int64_t steps = 510;
  CLI::App app("Fits Gaussians to a picture, and writes both.");
  app.add_option("--out", folder, "The folder of the checkpoint and the pictures")
      ->capture_default_str();
  app.add_option("--steps", steps)->check(CLI::PositiveNumber)->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  fit(folder, steps);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "gaussians: " << error.what() << '\n';
  return 1;
}
