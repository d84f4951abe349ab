#include "ampengine/diagnostics/devices.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>

#include "base/log.h"
#include "base/require.h"
#include "diagnostics/host_memory.h"
#include "hooks/allocations.h"

namespace ampengine {
namespace {

/// The GPU with its index, and LibTorch's allocator started.
c10::Device checked_gpu(c10::Device device, const char* call) {
  const int gpus = int{static_cast<unsigned char>(torch::cuda::device_count())};
  detail::require(device.is_cuda() && gpus > 0 && device.index() < gpus, call, ": the device is ",
                  device, ", and there are ", gpus, " GPUs; choose one of them or the CPU");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return device.has_index() ? device : get_current_device();
}

c10::CachingDeviceAllocator::DeviceStats statistics(c10::Device gpu) {
  return c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(gpu.index());
}

constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);

}  // namespace

c10::Device get_current_device() {
  return torch::cuda::is_available() ? c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice()
                                     : c10::Device(c10::kCPU);
}

void synchronize() {
  // Waiting for a GPU that is not in use would start it.
  const c10::Device device = get_current_device();
  if (device.is_cuda() && at::detail::getCUDAHooks().hasPrimaryContext(device.index()))
    torch::cuda::synchronize(device.index());
}

void empty_cache() {
  if (torch::cuda::is_available() && c10::getDeviceAllocator(c10::kCUDA)->initialized())
    c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
}

std::int64_t cpu_memory_capacity() { return detail::host_memory_limit() / detail::ranks_on_host(); }

std::int64_t device_memory_capacity(c10::Device device) {
  if (device.is_cpu()) return cpu_memory_capacity();
  const c10::Device gpu = checked_gpu(device, "device_memory_capacity");
  const std::size_t total = c10::getDeviceAllocator(c10::kCUDA)->getMemoryInfo(gpu.index()).second;
  return static_cast<std::int64_t>(static_cast<double>(total) * detail::gpu_memory_fraction(gpu));
}

std::int64_t device_memory_used(c10::Device device) {
  if (device.is_cpu()) return detail::resident_bytes();
  return statistics(checked_gpu(device, "device_memory_used")).allocated_bytes[kAllPools].current;
}

void set_process_memory_fraction(double ratio) {
  constexpr const char* kCall = "set_process_memory_fraction";
  detail::require(ratio > 0 && ratio <= 1, kCall, ": ratio is ", ratio,
                  "; it must be above 0 and at most 1");
  if (torch::cuda::is_available())
    detail::set_gpu_memory_fraction(checked_gpu(c10::kCUDA, kCall), ratio);
}

void report_memory_usage(const std::string& message, const Logger& logger, bool report_cpu) {
  const auto shown = [](std::int64_t bytes) {
    return detail::in_units(static_cast<double>(bytes));
  };
  std::string text = message + ":";
  if (torch::cuda::is_available()) {
    const c10::Device gpu = checked_gpu(c10::kCUDA, "report_memory_usage");
    const auto stats = statistics(gpu);
    text += c10::str(" ", gpu, " holds ", shown(stats.allocated_bytes[kAllPools].current),
                     " of tensors (peak ", shown(stats.allocated_bytes[kAllPools].peak), ") in ",
                     shown(stats.reserved_bytes[kAllPools].current), " reserved (peak ",
                     shown(stats.reserved_bytes[kAllPools].peak), ")", report_cpu ? ";" : "");
  }
  if (report_cpu || !torch::cuda::is_available())
    text +=
        " the CPU holds " + shown(detail::resident_bytes()) + " of " + shown(cpu_memory_capacity());
  logger ? logger(LogLevel::kInfo, text) : detail::announce(text);
}

}  // namespace ampengine
