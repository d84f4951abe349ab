// What LibTorch's own operators become under 16-bit autocast on the CPU; see amp/stock_ops.cpp.
// All take ordinary CPU tensors whose shapes have been checked, and record autograd history.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace ampengine::detail {

/// Gives `activated`, which a matmul has worked out as `gelu_tanh(x)`, that call's history. This
/// one also takes tensors on a GPU.
at::Tensor record_gelu_tanh(const at::Tensor& x, const at::Tensor& activated);

at::Tensor own_gelu(const at::Tensor& x, bool tanh_form);

/// Past this width, the plain fp32 sums of the norms' kernels lose digits.
inline constexpr std::int64_t kWidestNorm = 1 << 16;

/// Over the last `width` elements. `weight` and `bias` may be undefined.
at::Tensor own_layer_norm(const at::Tensor& input, std::int64_t width, const at::Tensor& weight,
                          const at::Tensor& bias, double eps);

/// A lookup whose backward touches only the rows that were used, if the table has a gradient
/// already: from a tied output layer, or an earlier batch.
at::Tensor own_embedding(const at::Tensor& weight, const at::Tensor& indices,
                         std::int64_t padding_index);

/// `a.bmm(b)` with the operands rounded to `dtype`. The result has that type, or fp32.
at::Tensor own_bmm(const at::Tensor& a, const at::Tensor& b, c10::ScalarType dtype,
                   c10::ScalarType result_type);

struct AttentionCall {
  at::Tensor mask = {};  ///< Optional, additive, and [batch, heads, queries, keys].
  bool causal = false;
  std::int64_t past = 0;      ///< In causal attention, query i sees the keys 0 to `past` + i.
  at::Tensor documents = {};  ///< Optional; see `causal_attention`.
  double scale = 1;
  double dropout = 0;
  at::DimVector output_strides = {};  ///< Dense, with the width innermost.
};

/// For [batch, heads, time, width] tensors of one type, none of them empty. Keys and values may
/// have fewer heads.
at::Tensor own_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const AttentionCall& call);

}  // namespace ampengine::detail
