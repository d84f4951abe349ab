// A bf16 weight and an int8 remainder, in ATen operators. `kernels::SplitWeights` is the fused
// form.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// The fp32 values, laid out like the plain tensor `weight`. Each rounds to its weight.
at::Tensor join_remainder(const at::Tensor& weight, const at::Tensor& remainder);

/// What is left of plain floating values after their rounding to bf16, to the nearest code.
at::Tensor remainder_of(const at::Tensor& values);

/// Rounds fp32 `values` to 24 bits by the low bytes of `dither`, into `weight` and `remainder`.
void split_with_dither(const at::Tensor& values, const at::Tensor& dither, const at::Tensor& weight,
                       const at::Tensor& remainder);

}  // namespace ampengine::detail
