// All of these work without a GPU, and before `init_distributed`. Sizes are in bytes, and reading
// one resets no peak.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include "ampengine/base/logging.h"
#include "ampengine/detail/module_handle.h"

namespace ampengine {

/// The current GPU, or the CPU where there is none.
c10::Device get_current_device();
/// Waits for the current GPU.
void synchronize();
/// Gives the GPU memory that LibTorch holds in reserve back to the driver.
void empty_cache();

/// Moves a module, a tensor, or a list of either to `get_current_device()`, and returns it.
template <class T>
T set_to_cuda(T&& value) {
  if constexpr (std::convertible_to<T&, detail::ModuleRef>) {
    const_cast<torch::nn::Module*>(detail::ModuleRef(value).module)->to(get_current_device());
  } else if constexpr (std::same_as<std::remove_reference_t<T>, at::Tensor>) {
    value = value.to(get_current_device());
  } else {
    for (auto& item : value) set_to_cuda(item);
  }
  return std::forward<T>(value);
}

/// The host's memory or the container's limit, whichever is less, shared among this host's ranks.
std::int64_t cpu_memory_capacity();
/// For a GPU, its memory times the fraction that this process may use.
std::int64_t device_memory_capacity(c10::Device device = get_current_device());
/// For a GPU, this process's tensors. For the CPU, all of its resident memory.
std::int64_t device_memory_used(c10::Device device = get_current_device());

/// Limits this process's tensors to a share of the current GPU. Without one it only checks `ratio`.
void set_process_memory_fraction(double ratio);

/// Logs `message` with the GPU's figures and, if `report_cpu` or there is no GPU, the CPU's.
void report_memory_usage(const std::string& message, const Logger& logger = nullptr,
                         bool report_cpu = false);

}  // namespace ampengine
