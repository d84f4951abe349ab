// The work of `linear_cross_entropy`, below autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace ampengine::detail {

/// The gradient of a logit is at most 1, and that of a rare token far below fp16's range. The loss
/// scale is not known in the forward, so gradients are made times this, the most that fp16 holds.
inline constexpr double kLogitGradientScale = 32768;

struct LossProblem {
  at::Tensor input;   ///< [tokens, width]
  at::Tensor weight;  ///< [vocabulary, width]
  at::Tensor bias;    ///< May be undefined.
  at::Tensor target;  ///< [tokens], contiguous
  std::int64_t ignore_index;
  c10::ScalarType compute_type;
  std::array<bool, 3> wanted;  ///< Gradients for input, weight and bias.
};

/// All in fp32, or fp64.
struct LossAndGradients {
  at::Tensor loss_sum;
  /// Those wanted, of `loss_sum` times `kLogitGradientScale`.
  std::array<at::Tensor, 3> gradients;
};

LossAndGradients chunked_loss(const LossProblem& problem);

}  // namespace ampengine::detail
