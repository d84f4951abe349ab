#include "ampengine/diagnostics/kernel_info.h"

#include "runtime/devices.h"
#include "runtime/gemm.h"

namespace ampengine {

std::string describe_kernels(c10::Device device, c10::ScalarType dtype) {
  const kernels::Backend* backend = detail::backend_for(device);
  const std::string optimizer = backend != nullptr ? backend->name() : "plain ATen";
  if (!device.is_cpu()) return "optimizer " + optimizer + ", matmuls LibTorch's";

  const kernels::cpu::InstructionSet& set = detail::cpu_instruction_set();
  constexpr std::int64_t kTypicalSize = 512;
  const detail::Gemm gemm = detail::choose_gemm(dtype, kTypicalSize, kTypicalSize, kTypicalSize);
  std::string matmuls = gemm == detail::Gemm::kOwn ? set.name : "LibTorch's";
  if (gemm == detail::Gemm::kOwn)
    matmuls += dtype == c10::kFloat ? " (with fast_cpu_matmul)" : " (16-bit operands, fp32 sums)";
  if (gemm == detail::Gemm::kLibTorchInFp32) matmuls += " (widened to fp32)";
  return "optimizer " + optimizer + ", matmuls " + matmuls + ", attention " + set.name;
}

}  // namespace ampengine
