#include <stdexcept>

#include "base/log.h"
#include "hooks/gpu_allocator.h"

namespace ampengine::detail {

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

}  // namespace ampengine::detail
