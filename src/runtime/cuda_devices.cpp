#ifdef AMPENGINE_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif
#include <map>
#include <mutex>

#include "kernels/cuda/cuda_backend.h"
#include "runtime/devices.h"

namespace ampengine::detail {
#ifdef AMPENGINE_WITH_CUDA
int cuda_architecture(c10::Device device) {
  if (!device.is_cuda()) return 0;
  static std::mutex mutex;
  static auto& known = *new std::map<c10::DeviceIndex, int>;  // optimizers may outlive main
  const c10::DeviceIndex index = device.has_index() ? device.index() : c10::cuda::current_device();
  const std::scoped_lock lock(mutex);
  if (!known.contains(index)) {
    const c10::cuda::CUDAGuard guard(index);
    known[index] = kernels::cuda::architecture();
  }
  return known[index];
}

const kernels::Backend* cuda_backend(c10::Device device) {
  return cuda_architecture(device) > 0 ? &kernels::cuda::backend() : nullptr;
}

void run_rows_on_gpu(const kernels::AnyRowKernel& kernel, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  kernels::cuda::run_rows(kernel, current_stream(device));
}

kernels::Stream current_stream(c10::Device device) {
  return device.is_cuda() ? c10::cuda::getCurrentCUDAStream(device.index()).stream() : nullptr;
}

std::uint64_t capture_id(c10::Device device) {
  if (!device.is_cuda() || cuda_backend(device) == nullptr) return 0;
  const c10::cuda::CUDAGuard guard(device);
  return kernels::cuda::capture_id(current_stream(device));
}
#else
int cuda_architecture(c10::Device /*device*/) { return 0; }
const kernels::Backend* cuda_backend(c10::Device /*device*/) { return nullptr; }
void run_rows_on_gpu(const kernels::AnyRowKernel& /*kernel*/, c10::Device /*device*/) {}
kernels::Stream current_stream(c10::Device /*device*/) { return nullptr; }
std::uint64_t capture_id(c10::Device /*device*/) { return 0; }
#endif
}  // namespace ampengine::detail
