#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {
namespace detail {

at::Tensor attend_causally(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           double dropout_p);

/// Unlike a set of overloads it can be passed by name, to `checkpoint` for one. It also converts to
/// a pointer to a function of the first four arguments.
struct CausalAttention {
  using Pointer = decltype(&attend_causally);

  at::Tensor operator()(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        double dropout_p = 0, const at::Tensor& documents = {}) const;
  // NOLINTBEGIN(google-explicit-constructor,google-runtime-operator)
  constexpr operator Pointer() const { return attend_causally; }
  constexpr Pointer operator&() const { return attend_causally; }
  // NOLINTEND(google-explicit-constructor,google-runtime-operator)
};

}  // namespace detail

/// `causal_attention(query, key, value, dropout_p = 0, documents = {})` is scaled dot-product
/// attention in which a query sees no later key. The tensors are [batch, heads, time, width].
///
/// - Keys and values may have fewer heads, a divisor of the queries', as in grouped-query
/// attention.
/// - They may have more positions, as a key-value cache has. The queries are then the last ones.
/// - `documents` is int64 [batch, the keys' time]. A query sees only keys with its own number,
/// which
///   serves for packed sequences and for padding.
///
/// It follows autocast. On the CPU it stores no scores; other devices, and fp64, get LibTorch's.
inline constexpr detail::CausalAttention causal_attention{};

}  // namespace ampengine
