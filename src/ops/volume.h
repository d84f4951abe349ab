// Images and filters of one to three dimensions, all seen as having three.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "kernels/gemm/nested_source.h"

namespace ampengine::detail {

/// (depth, height, width)
using Triple = std::array<std::int64_t, 3>;

/// A view of a CPU tensor as (batch, depth, height, width, channels). A weight's batch is its first
/// dimension. Unlike a tensor's views, these cost no allocation, and their strides may be negative.
struct Volume {
  using Axis = kernels::cpu::Axis;

  /// Of a tensor that is (batch, channels, ...).
  static Volume of(const at::Tensor& tensor);
  /// Uninitialised and dense, with the channels last in memory.
  static Volume empty(std::int64_t batch, const Triple& sizes, std::int64_t channels,
                      c10::ScalarType type);

  [[nodiscard]] Triple sizes() const { return {space[0].size, space[1].size, space[2].size}; }
  [[nodiscard]] kernels::Dtype dtype() const;
  [[nodiscard]] kernels::cpu::Axes pixels() const { return {batch, space[0], space[1], space[2]}; }
  [[nodiscard]] kernels::cpu::Axes pixels_of_one() const { return {space[0], space[1], space[2]}; }
  /// Whether it is laid out as `empty` would be.
  [[nodiscard]] bool is_channels_last() const;

  /// `sizes` places in each dimension, from `first` on and `steps` apart.
  [[nodiscard]] Volume box(const Triple& first, const Triple& sizes,
                           const Triple& steps = {1, 1, 1}) const;
  /// Itself if it has this type and `is_channels_last`, and else such a copy.
  [[nodiscard]] Volume channels_last(c10::ScalarType type) const;
  /// A copy with channels last, which lies at `before` in zeros of these sizes.
  [[nodiscard]] Volume padded(const Triple& before, const Triple& sizes,
                              c10::ScalarType type) const;
  void copy_to(const Volume& target) const;

  at::Tensor memory;
  std::byte* data;
  Axis batch;
  std::array<Axis, 3> space;
  Axis channels;
};

}  // namespace ampengine::detail
