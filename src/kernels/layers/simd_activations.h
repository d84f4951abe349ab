// GELU, tanh and dropout, on fp32, fp16 or bf16 arrays, with fp32 arithmetic.
#pragma once

#include <cstdint>

#include "kernels/cpu/instruction_set.h"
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

  static AMPENGINE_INLINE typename Isa::Floats tanh_of(typename Isa::Floats x) {
    const Sigmoid<SimdTeam<Isa>> of_twice(x + x);
    // Near 0 that difference cancels, and three terms of the series are exact in fp32.
    const Floats square = x * x;
    const Floats series = x * (1 + square * (square * (2.0F / 15) - 1.0F / 3));
    return square < 0.01F ? series : of_twice.value - of_twice.rest;
  }

  __attribute__((flatten)) static void tanh(Dtype dtype, void* x, void* y, std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        Lanes::store(static_cast<S*>(y) + i, count, tanh_of(Lanes::load(in + i, count, 0)));
      });
    });
  }

  __attribute__((flatten)) static void gelu(GeluForm form, Dtype dtype, void* x, void* y,
                                            std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats value = Lanes::load(in + i, count, 0);
        Lanes::store(static_cast<S*>(y) + i, count,
                     form == GeluForm::kTanh ? gelu_of(value) : value * Normal(value).below);
      });
    });
  }

  __attribute__((flatten)) static void gelu_backward(GeluForm form, Dtype dtype, void* x,
                                                     void* grad_y, void* grad_x,
                                                     std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats slope = gelu_slope(form, Lanes::load(in + i, count, 0));
        Lanes::store(static_cast<S*>(grad_x) + i, count,
                     Lanes::load(static_cast<const S*>(grad_y) + i, count, 0) * slope);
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

  /// The standard normal distribution at x.
  struct Normal {
    AMPENGINE_INLINE explicit Normal(Floats x) {
      // The tail beyond |x| is e^(-x^2 / 2) t P(t), with t = 1 / (1 + 0.3 |x|). P is a
      // least-squares fit with a relative error of 1e-7, so the result is as exact far below 0 as
      // near it.
      constexpr float kFit[] = {0.0363567519F, -0.160058322F, 0.211301649F, -0.0582695943F,
                                0.131008225F,  0.099164552F,  0.120875425F, 0.119621262F};
      const Floats bell = exp_of_negative<Isa>(x * x * -0.5F);
      const Floats t = 1.0F / (Lanes::magnitude(x) * 0.3F + 1.0F);
      Floats series = {};
      AMPENGINE_UNROLL
      for (const float coefficient : kFit) series = (series + coefficient) * t;
      const Floats tail = bell * series;
      below = x < 0.0F ? tail : 1.0F - tail;
      density = bell * (std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>);
    }
    Floats below;
    Floats density;
  };

  static AMPENGINE_INLINE Floats gelu_slope(GeluForm form, Floats x) {
    if (form == GeluForm::kExact) {
      const Normal normal(x);
      return normal.below + x * normal.density;
    }
    const auto [open, shut] = gate(x);
    return open + x * open * shut * (x * x * (3 * kCubic) + kLinear);
  }
};

}  // namespace ampengine::kernels::cpu
