// The CPU's matrix product kernel, on tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/matmul.h"

namespace ampengine::detail {

/// Whether this CPU is better off multiplying `dtype` in fp32, for want of a matrix unit for it.
/// AMPENGINE_CPU_16BIT set to "widen" or "native" overrides the answer.
bool cpu_needs_widening(c10::ScalarType dtype);

/// Whether our matrix product kernel is the faster one for `dtype`: with AVX2 or better, wherever
/// widening is needed, and for fp32 on AMD processors, on which LibTorch's MKL is slow.
bool cpu_prefers_own_product(c10::ScalarType dtype);

/// A tensor's last two dimensions and, if it has three, its first.
kernels::cpu::Matrix matrix_of(const at::Tensor& tensor);

/// out = alpha a b + beta addend, for matrices or for batches of them.
struct ProductOperands {
  const at::Tensor& a;
  const at::Tensor& b;
  at::Tensor addend = {};  ///< Optional, and broadcast. It may be the output.
  double alpha = 1;
  double beta = 1;

  /// Whether the shapes agree, nothing is empty, and the memory holds the values as they are.
  [[nodiscard]] bool fit_kernel(std::int64_t dimensions) const;
  [[nodiscard]] at::DimVector out_shape() const;
};

/// The operands must fit. Each tensor may be fp32, fp16 or bf16; `out` has dense rows.
void cpu_product(const ProductOperands& operands, const at::Tensor& out);

}  // namespace ampengine::detail
