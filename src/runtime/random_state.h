#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace ampengine::detail {

/// Counts the GPUs without initialising any of them.
int gpu_count();

/// The states of LibTorch's default generators: the CPU's, and that of each GPU in use.
struct RandomState {
  static RandomState now();
  static at::Tensor of(c10::Device device);
  void restore() const;

  std::vector<std::pair<c10::Device, at::Tensor>> states;
};

}  // namespace ampengine::detail
