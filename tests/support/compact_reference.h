// Reads compact state by the formulas of docs/checkpoints.md, in fp64, with none of the library's
// code.
#pragma once

#include "support/fixtures.h"

namespace ampengine::test {

/// One contiguous parameter's state, as vectors on the CPU.
struct DecodedState {
  DecodedState(const StateDict& state, const torch::Tensor& parameter, int index = 0) {
    const auto vector = [](const torch::Tensor& tensor) {
      return tensor.detach().to(torch::kCPU, torch::kFloat64).flatten();
    };
    const auto field = [&](const char* name) {
      return state.tensors.at(c10::str("state.", index, ".", name));
    };
    const auto scale = [&](int which) {
      return vector(field("scales").select(1, which))
          .repeat_interleave(32)
          .slice(0, 0, parameter.numel());
    };
    first_scale = scale(0);
    root_scale = scale(1);
    first_code = vector(field("first_codes"));
    root_code = vector(field("root_codes"));
    const torch::Tensor z = first_code / 127;
    m = z / (2 - z.abs()) * first_scale;
    root = root_code / 255 * root_scale;

    w = vector(parameter);
    if (const auto master = state.tensors.find(c10::str("master.", index));
        master != state.tensors.end())
      w = vector(master->second);
    if (const auto codes = state.tensors.find(c10::str("remainder.", index));
        codes != state.tensors.end()) {
      const torch::Tensor bits = parameter.detach().to(torch::kFloat32).view(torch::kInt32);
      w = vector((bits + codes->second.to(torch::kInt32) * 256).view(torch::kFloat32));
    }
  }

  torch::Tensor first_scale, root_scale, first_code, root_code, m, root, w;
};

/// Wraps AdamW with compact state around one weight, which becomes `dtype` unless that is fp32.
inline AMPOptimizer compact_adam(const torch::Tensor& weight, OptimizerConfig config,
                                 torch::Dtype dtype = torch::kBFloat16, double max_norm = 0) {
  config.compact_state = config.compact_state.value_or(true);
  const auto adam = std::make_shared<FusedAdam>(std::vector{weight}, config);
  if (dtype == torch::kFloat32) {
    return AMPOptimizer(adam, std::nullopt, {.max_norm = max_norm > 0 ? max_norm : kInf});
  }
  const torch::nn::ParameterList net;
  net.ptr()->append(weight);
  return std::get<1>(convert_to_naive_amp(
      net, adam, {.dtype = dtype, .clip_grad_norm = max_norm, .scaler = {.enabled = false}}));
}

}  // namespace ampengine::test
