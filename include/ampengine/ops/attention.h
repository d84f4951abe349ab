#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// As `torch::scaled_dot_product_attention` with `is_causal`, for three tensors of one shape
/// [batch, heads, time, width]. On the CPU, where LibTorch stores every score once there is
/// dropout, it stores none. It follows autocast. Other devices, and fp64, get LibTorch's.
at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            double dropout_p = 0);

}  // namespace ampengine
