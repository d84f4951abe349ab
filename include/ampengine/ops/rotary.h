#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// Rotary position embedding, as in Hugging Face's Llama: element i of a head is paired with
/// element i + width / 2. `x` is [batch, heads, time, width], and the tables are [time, width / 2]
/// in fp32. The result has the type of `x`.
at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace ampengine
