// What LibTorch's own operators become under 16-bit autocast on the CPU; see amp/stock_ops.cpp.
// All take ordinary CPU tensors whose shapes have been checked, and record autograd history.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace ampengine::detail {

/// `input` [..., k] times `matrix` [k, n], plus `bias` [n] if that is defined, with operands and
/// result in `type`. Each gradient is written in its own tensor's type, never rounded on the way.
at::Tensor cast_and_multiply(const at::Tensor& input, const at::Tensor& matrix,
                             const at::Tensor& bias, c10::ScalarType type);

/// `weight.to(type)`, in memory that all uses of the weight share. Each use has a node of its own,
/// so their gradients are added up in fp32.
at::Tensor shared_cast(const at::Tensor& weight, c10::ScalarType type);

/// Past this width, the plain fp32 sums of the norms' kernels lose digits.
inline constexpr std::int64_t kWidestNorm = 1 << 16;

/// Over the last `width` elements. `weight` and `bias` may be undefined.
at::Tensor own_layer_norm(const at::Tensor& input, std::int64_t width, const at::Tensor& weight,
                          const at::Tensor& bias, double eps);

/// A lookup whose backward touches only the rows that were used, if the table has a gradient
/// already: from a tied output layer, or an earlier batch.
at::Tensor own_embedding(const at::Tensor& weight, const at::Tensor& indices,
                         std::int64_t padding_index);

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
