#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// The same function as `torch::gelu(x, "tanh")`, GPT-2's activation, with faster CPU kernels for
/// forward and backward. Other devices, and fp64, get LibTorch's.
at::Tensor gelu_tanh(const at::Tensor& x);

}  // namespace ampengine
