// GELU and dropout, on fp32, fp16 or bf16 arrays, with fp32 arithmetic.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd_team.h"
#include "kernels/layers/dropout_mask.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class Activations {
 public:
  static AMPENGINE_INLINE typename Isa::Floats gelu_of(typename Isa::Floats x) {
    return x * gate(x).value;
  }

  __attribute__((flatten)) static void gelu(Dtype dtype, void* x, void* y, std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        Lanes::store(static_cast<S*>(y) + i, count, gelu_of(Lanes::load(in + i, count, 0)));
      });
    });
  }

  __attribute__((flatten)) static void gelu_backward(Dtype dtype, void* x, void* grad_y,
                                                     void* grad_x, std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats value = Lanes::load(in + i, count, 0);
        const auto [open, shut] = gate(value);
        const Floats slope = value * value * (3 * kCubic) + kLinear;
        const Floats upstream = Lanes::load(static_cast<const S*>(grad_y) + i, count, 0);
        Lanes::store(static_cast<S*>(grad_x) + i, count,
                     upstream * (open + value * open * shut * slope));
      });
    });
  }

  __attribute__((flatten)) static void dropout(Dtype dtype, void* x, void* y, std::int64_t size,
                                               const DropoutMask mask) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        Lanes::store(static_cast<S*>(y) + i, count,
                     Lanes::load(in + i, count, 0) * mask.factors<Floats, Words>(i));
      });
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  // GELU's tanh form is x sigmoid(kLinear x + kCubic x^3), as (1 + tanh u) / 2 = sigmoid(2 u).
  static constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  static AMPENGINE_INLINE Sigmoid<SimdTeam<Isa>> gate(Floats x) {
    return Sigmoid<SimdTeam<Isa>>(x * (x * x * kCubic + kLinear));
  }
};

}  // namespace ampengine::kernels::cpu
