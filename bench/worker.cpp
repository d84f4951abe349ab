// One contender, driven by bench.py over lines of JSON. The first line describes the work, which is
// then done once. Each later line is a number of repeats, and is answered with their mean time.
#include <ampengine/distributed/ranks.h>
#include <ampengine/runtime/kernel_info.h>
#include <torch/cuda.h>
#include <torch/utils.h>
#include <torch/version.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <map>

#include "cases.h"
#include "memory_meter.h"

namespace {

void reply(const bench::Json& answer) {
  std::puts(answer.dump().c_str());
  std::fflush(stdout);
}

void serve() {
  std::string line;
  std::getline(std::cin, line);
  const bench::Json spec = bench::Json::parse(line);
  const torch::Device device(spec.at("device").get<std::string>());
  std::optional<bench::MemoryMeter> meter;
  if (spec.value("count_memory", false)) meter.emplace(device);
  at::globalContext().setAllowTF32CuDNN(false);  // fp32 means fp32, as it does for matmuls
  at::globalContext().setSDPUseFlash(!spec.value("cudnn_attention", false));
  ampengine::init_distributed();
  torch::manual_seed(0);

  const std::map<std::string, bench::Work (*)(const bench::Json&, torch::Device)> kinds = {
      {"optimizer", bench::optimizer_step}, {"bandwidth", bench::memory_pass},
      {"training", bench::training_step},   {"idle", bench::idle_diagnostics},
      {"file", bench::checkpoint_file},     {"loss", bench::output_loss},
      {"stock", bench::stock_gpt_step},     {"peak", bench::multiply_adds},
      {"layer", bench::fused_layer},        {"network", bench::network_step},
      {"generate", bench::generation}};
  const auto greet = [&](const torch::Tensor& loss) {
    reply({{"first_loss", loss.defined() ? loss.item<double>() : 0},
           {"libtorch", TORCH_VERSION},
           {"threads", torch::get_num_threads()},
           {"kernels", ampengine::describe_kernels(device, torch::kBFloat16)}});
  };
  if (spec.at("kind") == "sweep" || spec.at("kind") == "calls") {
    greet({});
    std::getline(std::cin, line);
    return reply(spec.at("kind") == "sweep" ? bench::matmul_sweep(spec) : bench::call_sweep(spec));
  }
  const bench::Work work = kinds.at(spec.at("kind"))(spec, device);
  greet(work());
  const auto now = [&] {
    if (device.is_cuda()) torch::cuda::synchronize();
    return std::chrono::steady_clock::now();
  };
  for (int repeats = 0; std::cin >> repeats;) {
    if (meter) meter->reset();
    const auto start = now();
    for (int i = 0; i < repeats; ++i) work();
    bench::Json answer = {
        {"ms", std::chrono::duration<double, std::milli>(now() - start).count() / repeats}};
    if (meter) {
      answer["peak_bytes"] = meter->read().peak_bytes;
      answer["live_bytes"] = meter->read().live_bytes;
      answer["allocations"] = meter->read().allocations;
    }
    reply(answer);
  }
}

}  // namespace

int main() {
  try {
    serve();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
