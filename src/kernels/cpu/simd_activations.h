// GELU, dropout and softmax, on fp32, fp16 or bf16 arrays, with fp32 arithmetic.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/cpu/dropout_mask.h"
#include "kernels/cpu/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class Activations {
 public:
  static void gelu(Dtype dtype, void* x, void* y, std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats value = load(in + i, count, 0);
        store(static_cast<S*>(y) + i, count, value * gate(value).open);
      });
    });
  }

  static void gelu_backward(Dtype dtype, void* x, void* grad_y, void* grad_x, std::int64_t size) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats value = load(in + i, count, 0);
        const auto [open, shut] = gate(value);
        const Floats slope = value * value * (3 * kCubic) + kLinear;
        const Floats upstream = load(static_cast<const S*>(grad_y) + i, count, 0);
        store(static_cast<S*>(grad_x) + i, count, upstream * (open + value * open * shut * slope));
      });
    });
  }

  static void dropout(Dtype dtype, void* x, void* y, std::int64_t size, const DropoutMask& mask) {
    with_type(x, dtype, [&]<class S>(const S* in) {
      over_vectors(size, [&](std::int64_t i, auto count) {
        store(static_cast<S*>(y) + i, count,
              load(in + i, count, 0) * mask.factors<Floats, Words>(i));
      });
    });
  }

  static void softmax_dropout(float* row, std::int64_t size, const DropoutMask& mask) {
    const float factor = exponentiate(row, size);
    for (std::int64_t i = 0; i < size; i += kWidth) {
      Lanes::store(row + i, Lanes::load(row + i) * factor * mask.factors<Floats, Words>(i));
    }
  }

  static void softmax_dropout_backward(float* row, float* grads, std::int64_t size,
                                       const DropoutMask& mask) {
    const float factor = exponentiate(row, size);
    Floats products = {};
    for (std::int64_t i = 0; i < size; i += kWidth) {
      const Floats weighted =
          Lanes::load(row + i) * factor * mask.factors<Floats, Words>(i) * Lanes::load(grads + i);
      Lanes::store(grads + i, weighted);
      products += weighted;
    }
    const auto mean = static_cast<float>(total(products));
    for (std::int64_t i = 0; i < size; i += kWidth) {
      const Floats chances = Lanes::load(row + i) * factor;
      Lanes::store(grads + i, Lanes::load(grads + i) - chances * mean);
      Lanes::store(row + i, chances * mask.factors<Floats, Words>(i));
    }
  }

  static float cross_entropy(Dtype dtype, void* logits, std::int64_t size, std::int64_t target,
                             float gradient_scale) {
    float loss = 0;
    with_type(logits, dtype, [&](auto* row) {
      const float peak = peak_of(row, size);
      typename Isa::Doubles sums = {};
      over_vectors(size, [&](std::int64_t i, auto count) {
        const Floats terms = exp(load(row + i, count, -INFINITY) - peak);
        sums += Isa::low_half(terms) + Isa::high_half(terms);
      });
      const double sum = total(sums);
      const double log_chance = static_cast<double>(widen(row[target])) - peak - log(sum);
      loss = static_cast<float>(-log_chance);
      if (gradient_scale == 0) return;

      const auto factor = static_cast<float>(gradient_scale / sum);
      over_vectors(size, [&](std::int64_t i, auto count) {
        store(row + i, count, exp(load(row + i, count, 0) - peak) * factor);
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
  using Whole = std::integral_constant<int, kWidth>;

  // GELU's tanh form is x sigmoid(kLinear x + kCubic x^3), as (1 + tanh u) / 2 = sigmoid(2 u).
  static constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  /// `body(index, count)`: the count is `Whole` but for a last, short vector.
  template <class Body>
  static AMPENGINE_INLINE void over_vectors(std::int64_t size, const Body& body) {
    std::int64_t i = 0;
    for (; i + kWidth <= size; i += kWidth) body(i, Whole{});
    if (i < size) body(i, static_cast<int>(size - i));
  }

  template <class S>
  static AMPENGINE_INLINE Floats load(const S* from, Whole /*count*/, float /*padding*/) {
    return Lanes::load(from);
  }
  template <class S>
  static Floats load(const S* from, int count, float padding) {
    Floats values = Floats{} + padding;
    for (int i = 0; i < count; ++i) values[i] = widen(from[i]);
    return values;
  }
  template <class S>
  static AMPENGINE_INLINE void store(S* to, Whole /*count*/, Floats values) {
    Lanes::store(to, values);
  }
  template <class S>
  static void store(S* to, int count, Floats values) {
    for (int i = 0; i < count; ++i) narrow(values[i], to[i]);
  }

  /// e^x for x <= 0, within two units in the last place. It is 0 below -80, which keeps slow
  /// subnormal numbers out of what follows.
  static AMPENGINE_INLINE Floats exp(Floats x) {
    // Adding 1.5 x 2^23 rounds to a whole number n and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
    const Floats n = shifted - kRounder;
    // r = x - n ln 2, with ln 2 in two parts, the first short enough for an exact product.
    // NOLINTNEXTLINE(modernize-use-std-numbers)
    const Floats r = x - n * 0x1.62e4p-1F - n * 0x1.7f7d1cp-20F;
    Floats series = r * (1.0F / 5040) + 1.0F / 720;
    series = series * r + 1.0F / 120;
    series = series * r + 1.0F / 24;
    series = series * r + 1.0F / 6;
    series = series * r + 0.5F;
    series = series * r + 1.0F;
    series = series * r + 1.0F;
    const auto two_to_n = same_bits<Floats>((same_bits<Words>(shifted) + 127U) << 23U);
    return x < -80.0F ? Floats{} : series * two_to_n;
  }

  template <class Vector>
  static AMPENGINE_INLINE double total(Vector values) {
    double sum = 0;
    for (std::size_t i = 0; i < sizeof(values) / sizeof(values[0]); ++i) sum += values[i];
    return sum;
  }

  /// Ignores NaN, which the sum that follows does not.
  template <class S>
  static AMPENGINE_INLINE float peak_of(const S* row, std::int64_t size) {
    Floats peaks = Floats{} - INFINITY;
    over_vectors(size, [&](std::int64_t i, auto count) {
      const Floats value = load(row + i, count, -INFINITY);
      peaks = value > peaks ? value : peaks;
    });
    float peak = -INFINITY;
    for (int i = 0; i < kWidth; ++i) peak = peaks[i] > peak ? peaks[i] : peak;

    return peak;
  }

  /// Replaces scores by their softmax, but for the factor that it returns.
  static AMPENGINE_INLINE float exponentiate(float* row, std::int64_t size) {
    const float peak = peak_of(row, size);
    Floats sums = {};
    for (std::int64_t i = 0; i < size; i += kWidth) {
      const Floats terms = exp(Lanes::load(row + i) - peak);
      Lanes::store(row + i, terms);
      sums += terms;
    }
    return static_cast<float>(1 / total(sums));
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
