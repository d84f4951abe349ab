// silu(gate) * up. The inputs may have strides between their rows, as two halves of one tensor do.
#pragma once

#include "kernels/rows/rows.h"

namespace ampengine::kernels {

template <class Team>
struct Sigmoid {
  using Floats = typename Team::Floats;

  /// It takes e^-|x| alone, which cannot overflow.
  AMPENGINE_INLINE explicit Sigmoid(const Floats& x) {
    const Floats e = Team::exp_of_negative(Team::magnitude(x) * -1.0F);
    const Floats large = Team::reciprocal(e + 1.0F);
    const Floats small = e * large;
    value = Team::if_negative(x, small, large);
    rest = Team::if_negative(x, large, small);
  }

  Floats value;
  Floats rest;  ///< 1 - value, without the cancellation
};

/// Forward if `grad_output` is null, and else backward. All but the inputs are contiguous.
struct Swiglu {
  static constexpr bool kReduces = false;

  Rows rows;
  std::int64_t size;  ///< Of all rows together. The last may be short.
  void* gate;
  void* up;
  std::int64_t gate_stride;
  std::int64_t up_stride;
  void* output = nullptr;
  void* grad_output = nullptr;
  void* grad_gate = nullptr;
  void* grad_up = nullptr;

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return start_aligned(gate, up, output, grad_output, grad_gate, grad_up) &&
           stay_aligned(rows.width, gate_stride, up_stride);
  }

  template <class Stored, class Team>
  AMPENGINE_INLINE void run(const Team& team, std::int64_t row) const {
    const Stored* gates = static_cast<Stored*>(gate) + row * gate_stride;
    const Stored* ups = static_cast<Stored*>(up) + row * up_stride;
    const std::int64_t first = row * rows.width;
    const std::int64_t width = size - first < rows.width ? size - first : rows.width;
    if (grad_output == nullptr) {
      team.over(width, [&](const auto& at) {
        const auto g = at.load(gates);
        const auto u = at.load(ups);
        at.store(static_cast<Stored*>(output) + first, g * Sigmoid<Team>(g).value * u);
      });
      return;
    }
    team.over(width, [&](const auto& at) {
      const auto g = at.load(gates);
      const auto u = at.load(ups);
      const auto grad = at.load(static_cast<Stored*>(grad_output) + first);
      const Sigmoid<Team> sigmoid(g);
      const auto silu = g * sigmoid.value;
      at.store(static_cast<Stored*>(grad_gate) + first,
               grad * u * (sigmoid.value + silu * sigmoid.rest));
      at.store(static_cast<Stored*>(grad_up) + first, grad * silu);
    });
  }
};

}  // namespace ampengine::kernels
