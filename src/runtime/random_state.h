#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace ampengine::detail {

/// Counts the GPUs without initialising any of them.
int gpu_count();

/// The CPU, and each GPU in use.
std::vector<c10::Device> devices_with_generators();
at::Generator default_generator(c10::Device device);
/// These two lock the generator.
at::Tensor state_of(at::Generator generator);
void set_state_of(at::Generator generator, const at::Tensor& state);

/// The states of LibTorch's default generators.
struct RandomState {
  static RandomState now();
  static at::Tensor of(c10::Device device) { return state_of(default_generator(device)); }
  void restore() const;

  std::vector<std::pair<c10::Device, at::Tensor>> states;
};

}  // namespace ampengine::detail
