#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// The same function as `torch::gelu(x, "tanh")`, GPT-2's activation, with faster CPU kernels for
/// forward and backward. Other devices, and fp64, get LibTorch's.
at::Tensor gelu_tanh(const at::Tensor& x);

/// `gelu_tanh(linear(x, weight, bias))`. In 16 bits, the matmul adds the bias and applies GELU as
/// it writes the result. It follows autocast.
at::Tensor linear_gelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});

}  // namespace ampengine
