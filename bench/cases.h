// The work that the benchmark times. Each case is built from a JSON description from bench.py.
#pragma once

#include <nlohmann/json.hpp>
#include <torch/types.h>

#include <functional>

namespace bench {

using Json = nlohmann::json;

inline torch::Dtype dtype_of(const Json& spec) {
  const std::string name = spec.at("dtype");
  if (name == "fp32") return torch::kFloat32;
  return name == "bf16" ? torch::kBFloat16 : torch::kFloat16;
}

/// Random leaves with random gradients.
std::vector<torch::Tensor> make_parameters(const Json& shapes, torch::Device device);

/// Does the work once, and returns its loss if it has one.
using Work = std::function<torch::Tensor()>;

/// Unscale, check, clip and update, on given gradients.
Work optimizer_step(const Json& spec, torch::Device device);
/// A pass over arrays far larger than any cache.
Work memory_pass(const Json& spec, torch::Device device);
/// A given number of operations, all multiply-adds in registers, on every thread.
Work multiply_adds(const Json& spec, torch::Device device);
/// Forward, backward and update.
Work training_step(const Json& spec, torch::Device device);
/// The same for a GPT, with nothing of ampengine.
Work stock_gpt_step(const Json& spec, torch::Device device);
/// A step, or a call without gradients, of a network of models.py.
Work network_step(const Json& spec, torch::Device device);
/// The example's greedy continuation of a prompt. Its loss is the number of new tokens.
Work generation(const Json& spec, torch::Device device);
/// The output projection and the loss, forward and backward.
Work output_loss(const Json& spec, torch::Device device);
/// One of the fused layers, forward and backward.
Work fused_layer(const Json& spec, torch::Device device);
/// Saving or loading weights and Adam's state.
Work checkpoint_file(const Json& spec, torch::Device device);
/// All that a step runs of the diagnostics while they are off, and its allocations too.
Work idle_diagnostics(const Json& spec, torch::Device device);

/// Times many products itself, as a process for each would take too long, and returns the times.
Json matmul_sweep(const Json& spec);
/// Times each public call of call_cases.h in that way, and returns the times by name.
Json call_sweep(const Json& spec);

}  // namespace bench
