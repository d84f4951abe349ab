// Adam's moments in 8 bits, in ATen operators. kernels/storage/compact_codes.h defines the codes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

namespace ampengine::detail {

struct CompactMoments {
  /// Zeros, laid out like the plain tensor `weight`.
  static CompactMoments zeros_for(const at::Tensor& weight);
  /// The nearest codes of two plain fp32 tensors that are laid out alike.
  static CompactMoments nearest(const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq);
  static std::int64_t groups_in(std::int64_t size);

  /// Both moments in fp32, laid out like the codes.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> expanded() const;
  /// Stores the moments after a step, which are laid out like the codes, as the kernels do.
  void store(const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq, double beta2,
             std::int64_t step, std::int64_t first_element) const;

  at::Tensor first_codes;  ///< int8
  at::Tensor root_codes;   ///< uint8
  at::Tensor scales;       ///< bf16 [groups, 2]. The groups follow the codes' order in memory.
};

/// The kernels' random words for a step, as int64 values laid out like the plain tensor `model`.
/// `first_element` is as in `kernels::ParamRow`.
at::Tensor dither_like(const at::Tensor& model, std::int64_t step, std::int64_t first_element);

// A bf16 weight and an int8 remainder, in ATen operators. `kernels::SplitWeights` is the fused
// form.

/// The fp32 values, laid out like the plain tensor `weight`. Each rounds to its weight.
at::Tensor join_remainder(const at::Tensor& weight, const at::Tensor& remainder);

/// What is left of plain floating values after their rounding to bf16, to the nearest code.
at::Tensor remainder_of(const at::Tensor& values);

/// Rounds fp32 `values` to 24 bits by the low bytes of `dither`, into `weight` and `remainder`.
void split_with_dither(const at::Tensor& values, const at::Tensor& dither, const at::Tensor& weight,
                       const at::Tensor& remainder);

}  // namespace ampengine::detail
