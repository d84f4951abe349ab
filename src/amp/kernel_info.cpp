#include "ampengine/diagnostics/kernel_info.h"

#include "amp/widening_scope.h"
#include "optim/devices.h"

namespace ampengine {

std::string describe_kernels(c10::Device device, c10::ScalarType dtype) {
  const kernels::Backend* backend = detail::backend_for(device);
  const bool widened = device.is_cpu() && detail::cpu_needs_widening(dtype);
  return std::string("optimizer ") + (backend != nullptr ? backend->name() : "plain ATen") +
         ", matmuls " + (widened ? "16-bit operands with fp32 arithmetic" : "LibTorch's own");
}

}  // namespace ampengine
