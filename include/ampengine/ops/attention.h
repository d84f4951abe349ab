#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// Scaled dot-product attention in which a query sees no later key. The tensors are
/// [batch, heads, time, width].
///
/// - Keys and values may have fewer heads, a divisor of the queries', as in grouped-query
/// attention.
/// - They may have more positions, as a key-value cache has. The queries are then the last ones.
/// - `documents` is int64 [batch, the keys' time]. A query sees only keys with its own number,
/// which
///   serves for packed sequences and for padding.
///
/// It follows autocast. On the CPU it stores no scores; other devices, and fp64, get LibTorch's.
at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            double dropout_p = 0, const at::Tensor& documents = {});

}  // namespace ampengine
