// Shares the passes of kernels/layers/simd_channels.h among the threads.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "kernels/layers/images.h"

namespace ampengine::detail {

/// A 16-bit (batch, channels, ...) tensor as (segments, rows, channels, length). Each channel of
/// each segment is a *slot*, which has sums and factors of its own.
class ChannelPasses {
 public:
  /// `per_sample`: each sample is a segment, and otherwise the whole batch is one.
  ChannelPasses(const at::Tensor& input, bool per_sample);

  [[nodiscard]] std::int64_t channels() const { return channels_; }
  [[nodiscard]] std::size_t slots() const {
    return static_cast<std::size_t>(segments_ * channels_);
  }
  [[nodiscard]] std::int64_t values_in_slot() const { return rows_ * length_; }
  [[nodiscard]] float first_value(std::size_t slot) const;
  /// The tensor, or a copy of it, in the input's order.
  [[nodiscard]] at::Tensor laid_out(const at::Tensor& tensor) const;

  /// For each slot: with d = x - centre, and g the gradient or, if that is undefined, d.
  struct Sums {
    std::vector<double> of_g;
    std::vector<double> of_gd;
  };
  /// They do not depend on the number of threads. Here and below, `grad` must be `laid_out`.
  [[nodiscard]] Sums sums(std::span<const float> centres, const at::Tensor& grad = {}) const;
  [[nodiscard]] at::Tensor apply(std::span<const float> centres,
                                 const kernels::cpu::ChannelFactors& factors,
                                 const at::Tensor& grad = {}) const;

 private:
  struct Place {
    std::int64_t slot;
    std::int64_t part;    ///< Of the segment's rows.
    std::int64_t offset;  ///< In bytes.
  };
  void over_blocks(std::span<const float> centres, const at::Tensor& grad, const auto& body) const;

  at::MemoryFormat format_;
  at::Tensor x_;
  std::int64_t segments_, channels_, length_, rows_;
  std::int64_t rows_in_part_, parts_;
};

}  // namespace ampengine::detail
