#ifdef AMPENGINE_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif
#include <stdexcept>

#include "base/log.h"
#include "hooks/allocations.h"

namespace ampengine::detail {
#ifdef AMPENGINE_WITH_CUDA
namespace caching = c10::cuda::CUDACachingAllocator;

double gpu_memory_fraction(c10::Device device) {
  return caching::getMemoryFraction(device.index());
}
void set_gpu_memory_fraction(c10::Device device, double fraction) {
  caching::setMemoryFraction(fraction, device.index());
}

void listen_to_gpu_allocator(void (*listener)(c10::Device, std::uintptr_t, std::int64_t)) {
  if (caching::name() != "native") {
    return log(
        LogLevel::kWarning,
        "the " + caching::name() + " allocator reports no events, so GPU allocations are not seen");
  }
  caching::attachAllocatorTraceTracker([listener]<class Event>(const Event& event) {
    if (event.action_ != Event::ALLOC && event.action_ != Event::FREE_REQUESTED) return;
    listener({c10::kCUDA, event.device_}, event.addr_,
             event.action_ == Event::ALLOC ? static_cast<std::int64_t>(event.size_) : 0);
  });
}
#else
double gpu_memory_fraction(c10::Device /*device*/) { return 1; }

void set_gpu_memory_fraction(c10::Device /*device*/, double /*fraction*/) {
  throw std::runtime_error(
      "set_process_memory_fraction: this ampengine was built without CUDA; build it with nvcc");
}

void listen_to_gpu_allocator(void (* /*listener*/)(c10::Device, std::uintptr_t, std::int64_t)) {
  log(LogLevel::kWarning,
      "this ampengine was built without CUDA, so it does not see GPU allocations; build it with "
      "nvcc");
}
#endif
}  // namespace ampengine::detail
