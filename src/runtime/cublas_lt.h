// cuBLASLt's matrix multiplication with an epilogue. LibTorch's own call of it does not keep GELU's
// input, which backward needs.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// output = gelu_tanh(x weight^T + bias), and `before_gelu` gets GELU's input. All are contiguous,
/// of one 16-bit type and on one GPU; `bias` and `before_gelu` may be undefined. Returns false, and
/// writes nothing, if cuBLASLt has no kernel for these shapes and addresses.
bool gemm_with_gelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                    const at::Tensor& output, const at::Tensor& before_gelu);

}  // namespace ampengine::detail
