#include <c10/cuda/CUDACachingAllocator.h>

#include "base/log.h"
#include "hooks/gpu_allocator.h"

namespace ampengine::detail {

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

}  // namespace ampengine::detail
