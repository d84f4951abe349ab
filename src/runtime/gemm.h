// Matrix multiplication (GEMM) on the CPU: which kernel serves one, and ours on tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/layers/matmul.h"

namespace ampengine::detail {

/// A tensor's last two dimensions and, if it has three, its first.
kernels::cpu::Matrix matrix_of(const at::Tensor& tensor);

/// out = alpha a b + beta addend, for matrices or for batches of them.
struct GemmOperands {
  const at::Tensor& a;
  const at::Tensor& b;
  at::Tensor addend = {};  ///< Optional, and broadcast. It may be the output.
  double alpha = 1;
  double beta = 1;
  bool overflows_as_fp16 = false;  ///< See `GemmProblem`.

  /// Whether the shapes agree, nothing is empty, and the memory holds the values as they are.
  [[nodiscard]] bool fit_kernel(std::int64_t dimensions) const;
  [[nodiscard]] at::DimVector out_shape() const;
};

enum class Gemm : std::uint8_t {
  kOwn,
  kLibTorch,
  kLibTorchInFp32,  ///< On widened copies of 16-bit operands.
};

/// The one place that picks the kernel for a type, a shape and this processor. It decides nothing
/// else: our other kernels, and the fp32 sums of gradients, serve every processor.
Gemm choose_gemm(c10::ScalarType dtype, std::int64_t rows, std::int64_t depth,
                 std::int64_t columns);
/// The same; never `kOwn` for operands that our kernel cannot take.
Gemm choose_gemm(const GemmOperands& operands, std::int64_t dimensions = 2);

/// Whether the CPU lacks instructions for 16-bit `dtype`, so that LibTorch is faster in fp32.
bool cpu_needs_widening(c10::ScalarType dtype);

/// The operands must fit. Each tensor may be fp32, fp16 or bf16; `out` has dense rows.
void cpu_gemm(const GemmOperands& operands, const at::Tensor& out);

}  // namespace ampengine::detail
