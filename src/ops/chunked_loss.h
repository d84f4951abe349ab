// The work of `linear_cross_entropy`: logits, loss and gradients, a chunk of tokens at a time.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace ampengine::detail {

/// The gradient of a logit is at most 1, and that of a rare token far below fp16's range. The loss
/// scale is not known in the forward, so gradients are made times this, the most that fp16 holds.
inline constexpr double kLogitGradientScale = 32768;

struct LossProblem {
  at::Tensor input = {};   ///< [tokens, width]
  at::Tensor weight = {};  ///< [vocabulary, width], or quantized
  at::Tensor bias = {};    ///< May be undefined.
  at::Tensor target = {};  ///< [tokens], contiguous
  /// Optional: a factor from -1 to 1 on each token's gradient. Contiguous, in the losses' type.
  at::Tensor token_scales = {};
  std::int64_t ignore_index = 0;
  double smoothing = 0;
  c10::ScalarType compute_type = at::kFloat;
  bool int8 = false;
  std::array<bool, 3> wanted = {};  ///< Gradients for input, weight and bias.
};

/// All in fp32, or fp64.
struct LossAndGradients {
  at::Tensor losses;  ///< [tokens]
  /// Those wanted, of the losses' sum times `kLogitGradientScale`.
  std::array<at::Tensor, 3> gradients;
  /// For a 16-bit weight, `gradients` has only the first half of the rows, or a few more, and this
  /// has the rest. That half's memory then fits the whole gradient in 16 bits.
  at::Tensor later_weight_rows;
};

LossAndGradients chunked_loss(const LossProblem& problem);

}  // namespace ampengine::detail
