#include "runtime/random_state.h"

#include <ATen/Context.h>

#include <mutex>

namespace ampengine::detail {

int gpu_count() {
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  return cuda.hasCUDA() ? int{static_cast<unsigned char>(cuda.deviceCount())} : 0;
}

RandomState RandomState::now() {
  std::vector<c10::Device> devices = {c10::kCPU};
  // Asking a GPU that is not in use would start it.
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  const int gpus = gpu_count();
  for (int i = 0; i < gpus; ++i) {
    const auto index = static_cast<c10::DeviceIndex>(i);
    if (cuda.hasPrimaryContext(index)) devices.emplace_back(c10::kCUDA, index);
  }
  RandomState result;
  for (const c10::Device device : devices) result.states.emplace_back(device, of(device));
  return result;
}

at::Tensor RandomState::of(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void RandomState::restore() const {
  for (const auto& [device, state] : states) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace ampengine::detail
