// Rotary position embedding: element i of a head is turned against element i + width / 2.
#pragma once

#include "kernels/rows/rows.h"

namespace ampengine::kernels {

/// `rows.width` is half of a head's width. The rows are counted as they lie in the contiguous
/// output: by batch, then by an outer and an inner dimension, of which one is time.
struct Rotary {
  static constexpr bool kReduces = false;

  Rows rows;
  std::uint32_t outer_size;
  std::uint32_t inner_size;
  bool time_is_outer;
  float direction;  ///< 1, or -1 to turn back, which is the gradient.
  void* input;
  std::int64_t batch_stride;
  std::int64_t outer_stride;
  std::int64_t inner_stride;
  const float* cos;  ///< [time, rows.width], as is `sin`.
  const float* sin;
  void* output;

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return start_aligned(input, cos, sin, output) &&
           stay_aligned(rows.width, batch_stride, outer_stride, inner_stride);
  }

  template <class Stored, class Team>
  AMPENGINE_INLINE void run(const Team& team, std::int64_t row) const {
    const std::uint32_t inner = static_cast<std::uint32_t>(row) % inner_size;
    const std::uint32_t rest = static_cast<std::uint32_t>(row) / inner_size;
    const std::uint32_t outer = rest % outer_size;
    const Stored* x = static_cast<Stored*>(input) + rest / outer_size * batch_stride +
                      outer * outer_stride + inner * inner_stride;
    const std::int64_t angles = (time_is_outer ? outer : inner) * rows.width;
    Stored* y = static_cast<Stored*>(output) + row * 2 * rows.width;
    team.over(rows.width, [&](const auto& at) {
      const auto first = at.load(x);
      const auto second = at.load(x + rows.width);
      const auto c = at.load(cos + angles);
      const auto s = at.load(sin + angles) * direction;
      at.store(y, first * c - second * s);
      at.store(y + rows.width, second * c + first * s);
    });
  }
};

}  // namespace ampengine::kernels
