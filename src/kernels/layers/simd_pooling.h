// Max pooling of contiguous images, for which LibTorch's kernel branches on every value.
#pragma once

#include <cmath>

#include "kernels/layers/images.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class SimdPooling {
 public:
  /// As in LibTorch, a window gives its last NaN, or else the first of its largest values.
  static void max_pool(const PoolPlane& plane) {
    with_type(plane.x, plane.dtype, [&]<class S>(const S* x) {
      for (int row = 0; row < plane.rows.outputs; ++row) {
        const std::ptrdiff_t first = std::ptrdiff_t{row} * plane.columns.outputs;
        pool_row(plane.rows, plane.columns, row, x, static_cast<S*>(plane.y) + first,
                 plane.indices + first);
      }
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kWidth = Lanes::kWidth;

  /// Loads with a stride are slow. So each lane has a window, one column after the last lane's, and
  /// only those that the stride hits are kept.
  template <class S>
  __attribute__((flatten)) static void pool_row(const PoolAxis rows, const PoolAxis columns,
                                                int row, const S* x, S* y, std::int64_t* indices) {
    const int top = row * rows.stride - rows.padding;
    const int first_line = top > 0 ? top : 0;
    const int end_line = top + rows.window < rows.inputs ? top + rows.window : rows.inputs;
    const int width = columns.inputs;
    const int size = rows.inputs * width;
    for (int out = 0; out < columns.outputs;) {
      const int left = out * columns.stride - columns.padding;
      Floats best = Floats{} - INFINITY;
      Words place = Words{} + ~0U;
      for (int line = first_line; line < end_line; ++line) {
        for (int column = left; column < left + columns.window; ++column) {
          const int at = line * width + column;
          const Floats values =
              at >= 0 && at + kWidth <= size ? Lanes::load(x + at) : load_at_edge(x, at, size);
          const Words numbers = Lanes::lane_numbers() + static_cast<std::uint32_t>(column);
          // NOLINTNEXTLINE(misc-redundant-expression): true in the lanes that hold NaN
          const auto is_better = (values > best) | (values != values) | (place == ~0U);
          const auto wins = is_better & (numbers < static_cast<std::uint32_t>(width));
          best = wins ? values : best;
          place = wins ? numbers + static_cast<std::uint32_t>(line * width) : place;
        }
      }
      for (int lane = 0; lane < kWidth && out < columns.outputs; lane += columns.stride, ++out) {
        indices[out] = place[lane];
        y[out] = x[place[lane]];
      }
    }
  }

  template <class S>
  __attribute__((noinline)) static Floats load_at_edge(const S* x, int at, int size) {
    S some[kWidth] = {};
    for (int lane = at < 0 ? -at : 0; lane < kWidth && at + lane < size; ++lane)
      some[lane] = x[at + lane];
    return Lanes::load(some);
  }
};

}  // namespace ampengine::kernels::cpu
