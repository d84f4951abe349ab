#include "ampengine/diagnostics/kernel_info.h"

#include "optim/cpu_product.h"
#include "optim/devices.h"

namespace ampengine {

std::string describe_kernels(c10::Device device, c10::ScalarType dtype) {
  const kernels::Backend* backend = detail::backend_for(device);
  std::string matmuls = "LibTorch's";
  if (device.is_cpu() && detail::cpu_prefers_own_product(dtype)) {
    matmuls = std::string(detail::cpu_instruction_set().name) +
              (dtype == c10::kFloat ? " (with fast_cpu_matmul)" : " (16-bit operands, fp32 sums)");
  } else if (device.is_cpu() && detail::cpu_needs_widening(dtype)) {
    matmuls += " (widened to fp32)";
  }
  return std::string("optimizer ") + (backend != nullptr ? backend->name() : "plain ATen") +
         ", matmuls " + matmuls;
}

}  // namespace ampengine
