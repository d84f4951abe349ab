// The flags that name devices and types, in LibTorch's terms.
#pragma once

#include <ampengine/distributed/ranks.h>
#include <torch/cuda.h>
#include <torch/types.h>

#include <string>

namespace gpt {

inline torch::Device pick_device(const std::string& name) {
  const auto gpus = int{static_cast<unsigned char>(torch::cuda::device_count())};
  const int ranks = ampengine::get_local_world_size();
  if (name == "auto" && gpus == 0) return torch::kCPU;
  if (name == "cpu") return torch::kCPU;
  if (ranks > 1 && (ranks > gpus || name.starts_with("cuda:"))) {
    throw std::invalid_argument(c10::str(
        "each of the ", ranks, " ranks on this host needs a GPU of its own, and there are ", gpus,
        "; start fewer with --device cuda, or use --device cpu"));
  }
  for (int i = 0; i < gpus; ++i) {
    if (name == "auto") return torch::kCUDA;
    if (name == "cuda" || name == "cuda:" + std::to_string(i)) return {name};
  }
  throw std::invalid_argument(c10::str("--device is \"", name, "\", and there are ", gpus,
                                       " usable GPUs; choose cpu",
                                       gpus > 0 ? ", cuda or cuda:N" : ""));
}

inline std::optional<torch::Dtype> pick_matmul_dtype(const std::string& name) {
  return name == "int8" ? std::optional(torch::kInt8) : std::nullopt;
}

inline torch::Dtype pick_dtype(const std::string& name) {
  if (name == "fp32") return torch::kFloat32;
  return name == "bf16" ? torch::kBFloat16 : torch::kFloat16;
}

}  // namespace gpt
