// Rewires autograd's graph. Checked on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// A sum of this many terms may be formed in 16 bits: it loses no more than a few roundings.
inline constexpr std::int64_t kShortSum = 4;

/// Autograd adds up the gradients from a tensor's uses in that tensor's type, and in bf16 a sum of
/// ones stops growing at 256. This changes the graph behind `loss` so that the gradients of each
/// 16-bit tensor with more than `kShortSum` uses are added up in fp32, and rounded once.
void sum_shared_gradients_in_fp32(const at::Tensor& loss);

}  // namespace ampengine::detail
