#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "ampengine/ops/quantized.h"

namespace ampengine {

/// `kNone` gives each token's loss, in the targets' shape.
enum class Reduction : std::uint8_t { kMean, kSum, kNone };

struct LinearCrossEntropyOptions {
  at::Tensor bias = {};
  /// Tokens with this target add nothing, and do not count towards the mean.
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  /// From 0 to 1: the share of each target that is spread evenly over the vocabulary.
  double label_smoothing = 0;
};

namespace detail {
struct LinearCrossEntropy {
  at::Tensor operator()(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                        const LinearCrossEntropyOptions& options = {}) const;
  at::Tensor operator()(const at::Tensor& input, const QuantizedWeight& weight,
                        const at::Tensor& target,
                        const LinearCrossEntropyOptions& options = {}) const;
};
}  // namespace detail

/// `linear_cross_entropy(input, weight, target, options = {})` is the cross-entropy of
/// `linear(input, weight, bias)`, worked out a few hundred tokens at a time, so that the logits
/// never exist whole. `input` is [..., width], `weight` [vocabulary, width], and `target` [...] of
/// int64. The matmuls follow autocast; the loss is fp32, or fp64. It can be differentiated once.
///
/// Ignored tokens cost nothing if `target` is on the CPU, as it may be beside an input on a GPU.
///
/// It is an object, so that it can be given to `initialize` as the criterion.
inline constexpr detail::LinearCrossEntropy linear_cross_entropy{};

}  // namespace ampengine
