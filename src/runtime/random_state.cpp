#include "runtime/random_state.h"

#include <ATen/Context.h>

#include <mutex>

namespace ampengine::detail {
namespace {

/// LibTorch makes its CPU generator at the first use, and so destroys it before any global object
/// that is older. Made when this library loads, it outlives a global whose destructor saves.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
[[maybe_unused]] const bool kGeneratorIsMade = default_generator(c10::kCPU).defined();

/// The same goes for `getCUDAHooks()`, which cannot be called that early: LibTorch's CUDA library
/// may load later. Null without that library.
const at::CUDAHooksInterface* lasting_cuda_hooks() {
  static const auto* hooks =
      at::CUDAHooksRegistry()->Create("CUDAHooks", at::CUDAHooksArgs{}).release();
  return hooks;
}

}  // namespace

int gpu_count() {
  const at::CUDAHooksInterface* cuda = lasting_cuda_hooks();
  if (cuda == nullptr || !cuda->hasCUDA()) return 0;
  return static_cast<unsigned char>(cuda->deviceCount());
}

std::vector<c10::Device> devices_with_generators() {
  std::vector<c10::Device> devices = {c10::kCPU};
  // Asking a GPU that is not in use would start it.
  const int gpus = gpu_count();
  for (int i = 0; i < gpus; ++i) {
    const auto index = static_cast<c10::DeviceIndex>(i);
    if (lasting_cuda_hooks()->hasPrimaryContext(index)) devices.emplace_back(c10::kCUDA, index);
  }
  return devices;
}

at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state_of(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

RandomState RandomState::now() {
  RandomState result;
  for (const c10::Device device : devices_with_generators())
    result.states.emplace_back(device, of(device));
  return result;
}

void RandomState::restore() const {
  for (const auto& [device, state] : states) set_state_of(default_generator(device), state);
}

}  // namespace ampengine::detail
