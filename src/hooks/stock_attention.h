// `nn::MultiheadAttention` throws if it has a padding mask and its scores are not fp32. That check
// is in no operator, and nothing before it tells whether there is a mask. So its products are known
// by their operands' strides, and the scores are always fp32. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// Whether these are heads as that module cuts them from a tensor of (position, batch, feature).
bool is_cut_into_heads(const at::Tensor& x);
/// Whether `query.bmm(key)` is its product of queries and keys.
bool is_stock_scores(const at::Tensor& query, const at::Tensor& key);

}  // namespace ampengine::detail
