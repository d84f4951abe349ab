#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "distributed/sharding.h"

namespace ampengine::detail {

/// The digits that a 16-bit weight lacks: an fp32 master or, for bf16, an 8-bit remainder in its
/// place. Asking for one form converts the other.
///
/// A master's element is valid only if it rounds to the weight's. Otherwise the user has written to
/// the weight, and that value is used.
///
/// `weight` is always the dense, 16-bit tensor that it belongs to: with `sharding`, a shard.
struct Master {
  [[nodiscard]] bool exists() const { return values.defined() || remainder.defined(); }
  [[nodiscard]] bool has_remainder(const at::Tensor& weight) const;

  /// These two give one form, in the weight's memory order, and make it if it is missing.
  at::Tensor as_fp32(const at::Tensor& weight);
  at::Tensor as_remainder(const at::Tensor& weight);

  /// `as_fp32`, after taking the user's writes to the weight in.
  at::Tensor current(const at::Tensor& weight);
  /// The weight with all the digits that are kept of it. Unlike `current`, it leaves the master as
  /// it is, as the user may yet put the old weight back. Do not write to the result. `may_wait`:
  /// for the GPU, to find out whether it can do without a copy.
  at::Tensor exact(const at::Tensor& weight, bool may_wait = false);

  /// These write in place where they can, since a CUDA graph may point at the memory.
  void assign(const at::Tensor& weight, const at::Tensor& exact_values);
  void assign_remainder(const at::Tensor& weight, const at::Tensor& codes);

  at::Tensor values = {};
  /// If defined, this is used, and `values` is kept only as a CUDA graph may point at it.
  at::Tensor remainder = {};
  std::optional<distributed::Sharding> sharding = std::nullopt;
};

}  // namespace ampengine::detail
