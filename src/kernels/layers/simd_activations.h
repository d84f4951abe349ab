// GELU, dropout and cross-entropy, on fp32, fp16 or bf16 arrays, with fp32 arithmetic.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/layers/dropout_mask.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class Activations {
 public:
  __attribute__((flatten)) static void gelu(Dtype dtype, void* x, void* y, std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats value = Lanes::load(in + i, count, 0);
        Lanes::store(static_cast<S*>(y) + i, count, value * gate(value).open);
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

  __attribute__((flatten)) static float cross_entropy(Dtype dtype, void* logits, std::int64_t size,
                                                      std::int64_t target, float gradient_scale) {
    float loss = 0;
    with_type(logits, dtype, [&](auto* row) {
      const float peak = peak_of(row, size);
      typename Isa::Doubles sums = {};
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats terms = exp(Lanes::load(row + i, count, -INFINITY) - peak);
        sums += Isa::low_half(terms) + Isa::high_half(terms);
      });
      const double sum = sum_of_lanes(sums);
      const double log_chance = static_cast<double>(widen(row[target])) - peak - log(sum);
      loss = static_cast<float>(-log_chance);
      if (gradient_scale == 0) return;

      const auto factor = static_cast<float>(gradient_scale / sum);
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        Lanes::store(row + i, count, exp(Lanes::load(row + i, count, 0) - peak) * factor);
      });
      narrow(static_cast<float>(expm1(log_chance) * gradient_scale), row[target]);
    });
    return loss;
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kWidth = Lanes::kWidth;

  // GELU's tanh form is x sigmoid(kLinear x + kCubic x^3), as (1 + tanh u) / 2 = sigmoid(2 u).
  static constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  static AMPENGINE_INLINE Floats exp(Floats x) { return exp_of_negative<Isa>(x); }

  /// Ignores NaN, which the sum that follows does not.
  template <class S>
  static AMPENGINE_INLINE float peak_of(const S* row, std::int64_t size) {
    Floats peaks = Floats{} - INFINITY;
    Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
      const Floats value = Lanes::load(row + i, count, -INFINITY);
      peaks = value > peaks ? value : peaks;
    });
    float peak = -INFINITY;
    for (int i = 0; i < kWidth; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    return peak;
  }

  struct Gate {
    Floats open;  ///< sigmoid(z)
    Floats shut;  ///< 1 - sigmoid(z), without the cancellation
  };

  static AMPENGINE_INLINE Gate gate(Floats x) {
    const Floats z = x * (x * x * kCubic + kLinear);
    const Floats e = exp(-Lanes::magnitude(z));
    const Floats large = 1.0F / (1.0F + e);
    const Floats small = e * large;
    return {.open = z < 0.0F ? small : large, .shut = z < 0.0F ? large : small};
  }
};

}  // namespace ampengine::kernels::cpu
