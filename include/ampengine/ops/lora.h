#pragma once

#include <ATen/core/Tensor.h>

#include "ampengine/ops/quantized.h"

namespace ampengine {

/// A linear layer with a low-rank adapter (LoRA):
/// `linear(x, weight, bias) + scale * linear(linear(x, a), b)`.
///
/// `weight` is [out, in], `a` [rank, in] and `b` [out, rank]; `bias` may be undefined. It follows
/// autocast, under which a frozen 16-bit `weight` may go with fp32 adapters and is not copied.
at::Tensor lora_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       const at::Tensor& a, const at::Tensor& b, double scale);
at::Tensor lora_linear(const at::Tensor& x, const QuantizedWeight& weight, const at::Tensor& bias,
                       const at::Tensor& a, const at::Tensor& b, double scale);

}  // namespace ampengine
