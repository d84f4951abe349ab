#include <ampengine/ampengine.h>

#include "cases.h"

namespace bench {

Work idle_diagnostics(const Json& spec, torch::Device device) {
  // The allocator's hook stays in place after its first use.
  ampengine::MemoryMonitor monitor(device);
  monitor.start();
  monitor.finish();
  const std::int64_t allocations = spec.at("allocations");
  return [=] {
    for (const char* phase : {"forward", "forward", "backward", "step"})
      const ampengine::ProfileScope scope(phase);
    for (std::int64_t i = 0; i < allocations; ++i) c10::GetAllocator(device.type())->allocate(64);
    return torch::Tensor();
  };
}

}  // namespace bench
