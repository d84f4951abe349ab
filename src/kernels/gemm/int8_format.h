// Multiplies bf16 or fp16 operands on the int8 units, which are twice as fast as the 16-bit ones.
// It costs an error of about 1% of a result's typical size, so it is only used when asked for.
//
// Each 64 values along K get fixed pseudo-random signs and a Hadamard transform. That rotation is
// the same for both operands, and so cancels in the product, but it spreads an outlier over its
// neighbours. Each group of a row's rotated values then shares a scale. No two rows share one.
#pragma once

#include <cstdint>

#include "kernels/gemm/blocking.h"
#include "kernels/gemm/integer_runs.h"
#include "kernels/gemm/pair_layout.h"

namespace ampengine::kernels::cpu {

/// An instruction set with `dot_int8`, which is like `dot_int16` for four unsigned bytes in `a` and
/// four signed ones in `left` and `right`. It must not saturate.
template <class Isa>
concept HasInt8Unit = requires { &Isa::dot_int8; };

inline constexpr int kRotated = 64;
inline constexpr int kInt8Group = 128;
/// Bit k is set if value k of those rotated together changes its sign. Without that, the mean of
/// values with one sign would become an outlier.
inline constexpr std::uint64_t kRotationSigns = 0x9e3779b97f4a7c15;

template <class Isa, class Unit, class Stored>
class Int8Format {
 public:
  static constexpr std::ptrdiff_t kGroupWords = kInt8Group / 4;
  /// A is stored with 128 added, so B's sums start at -128 times its own sum.
  static constexpr bool kHasStarts = true;
  static AMPENGINE_INLINE std::ptrdiff_t words(int kc) {
    return std::ptrdiff_t{kc + kRotated - 1} / kRotated * (kRotated / 4);
  }
  static AMPENGINE_INLINE void dot(auto&... vectors) { Unit::dot_int8(vectors...); }

  /// `Strip` tells A from B.
  template <int Strip>
  static bool pack(const Matrix& from, const PackedBlock& to) {
    alignas(64) float pairs[kTileColumns * kInt8Group / 2];
    for (int k = 0; k < to.kc; k += kInt8Group) {
      const int count = to.kc - k < kInt8Group ? to.kc - k : kInt8Group;
      Packing<PairLayout<Isa>>::template pack_strips<Strip>(from.from(0, k), to.rows, count, pairs);
      for (int row = 0; row < (to.rows + Strip - 1) / Strip * Strip; row += kWidth) {
        const std::ptrdiff_t strip = row - row % Strip;
        const std::ptrdiff_t place = k / kInt8Group * to.scale_stride + row;
        quantize<Strip>(
            pairs + strip * ((count + 1) / 2) + row % Strip, count,
            to.words + strip * words(to.kc) + std::ptrdiff_t{k} / 4 * Strip + row % Strip,
            to.scales + place, to.squares + place);
      }
    }
    return true;
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kWidth = Lanes::kWidth;

  static AMPENGINE_INLINE void hadamard_of_8(Floats (&x)[8]) {
    AMPENGINE_UNROLL
    for (int gap = 1; gap < 8; gap *= 2) {
      AMPENGINE_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const int i = pair / gap * 2 * gap + pair % gap;
        const Floats sum = x[i] + x[i + gap];
        x[i + gap] = x[i] - x[i + gap];
        x[i] = sum;
      }
    }
  }

  /// Rotates 64 values of each of a vector of rows, and enlarges them 8 times. Those past `words`
  /// pairs are 0. Returns the largest magnitudes.
  template <int Strip>
  static AMPENGINE_INLINE Floats rotate(const float* pairs, auto words, Floats* to) {
    Floats x[8];
    AMPENGINE_UNROLL
    for (int outer = 0; outer < 8; ++outer) {
      AMPENGINE_UNROLL
      for (int i = 0; i < 8; i += 2) {
        const int word = 4 * outer + i / 2;
        x[i] = x[i + 1] = Floats{};
        if (word >= words) continue;
        const auto signs = static_cast<std::uint32_t>(kRotationSigns >> (2U * word));
        const WidePair<Isa, Stored> pair(pairs + std::ptrdiff_t{word} * Strip,
                                         ((signs & 1U) << 15U) | ((signs & 2U) << 30U));
        x[i] = pair.first;
        x[i + 1] = pair.second;
      }
      hadamard_of_8(x);
      AMPENGINE_UNROLL
      for (int i = 0; i < 8; ++i) to[8 * i + outer] = x[i];
    }
    Floats peaks[2] = {};
    for (int outer = 0; outer < 8; ++outer, to += 8) {
      AMPENGINE_UNROLL
      for (int i = 0; i < 8; ++i) x[i] = to[i];
      hadamard_of_8(x);
      AMPENGINE_UNROLL
      for (int i = 0; i < 8; ++i) {
        to[i] = x[i];
        peaks[i % 2] = Isa::max(peaks[i % 2], Lanes::magnitude(x[i]));
      }
    }
    return Isa::max(peaks[0], peaks[1]);
  }

  /// Converts one group, of `count` values, of a vector of rows.
  template <int Strip>
  __attribute__((noinline, flatten)) static void quantize(const float* pairs, int count, float* to,
                                                          float* scales, float* starts) {
    Floats values[kInt8Group];
    Floats peak = {};
    Floats poison = {};
    int done = 0;
    for (; done < count; done += kRotated, pairs += std::ptrdiff_t{kRotated} / 2 * Strip) {
      constexpr std::integral_constant<int, kRotated / 2> kAll;
      peak = Isa::max(peak, count - done >= kRotated
                                ? rotate<Strip>(pairs, kAll, values + done)
                                : rotate<Strip>(pairs, (count - done + 1) / 2, values + done));
      poison += values[done] * 0;  // an inf or a NaN has reached all 64
    }
    constexpr float kLargest = 127;
    peak = Lanes::at_least(peak, 0x1p-100F);
    Lanes::store(scales, peak * (1 / (8 * kLargest)) + poison);

    // Adding this rounds, and leaves the integer plus 128 in the low byte.
    constexpr float kShift = 0x1.8p23F + 128;
    constexpr std::uint32_t kHighBits = 0x4b400000U + (0x4b400000U << 8U);
    constexpr bool kIsB = Strip > kWidth;
    const Floats inverse = kLargest / peak;
    const auto word_at = [&](int k) {
      Words word = Words{} - kHighBits;
      AMPENGINE_UNROLL
      for (unsigned i = 0; i < 4; ++i)
        word += Lanes::bits(values[k + i] * inverse + kShift) << (8 * i);
      return Lanes::from_bits(kIsB ? word ^ 0x80808080U : word);
    };
    Floats even_sums = {};
    Floats odd_sums = {};
    for (int k = 0; k < done; k += 8, to += std::ptrdiff_t{2} * Strip) {
      const Floats even = word_at(k);
      const Floats odd = word_at(k + 4);
      Lanes::store(to, even);
      Lanes::store(to + Strip, odd);
      if constexpr (kIsB)
        Unit::dot_int8(even_sums, odd_sums, Lanes::from_bits(Words{} + 0x80808080U), even, odd);
    }
    Lanes::store(starts, Lanes::from_bits(-(Lanes::bits(even_sums) + Lanes::bits(odd_sums))));
  }
};

template <class Isa, class Unit, class Stored>
inline constexpr GemmFormat kInt8Format = {
    .name = "int8",
    .mr = Isa::kMr,
    .nr = 2 * SimdLanes<Isa>::kWidth,
    .kc = 512,
    .values_per_word = 4,
    .k_unit = kRotated,
    .group = kInt8Group,
    .tolerance = 0,
    .pack_a = Int8Format<Isa, Unit, Stored>::template pack<SimdLanes<Isa>::kWidth>,
    .pack_b = Int8Format<Isa, Unit, Stored>::template pack<2 * SimdLanes<Isa>::kWidth>,
    .multiply = multiply_runs<IntegerRuns<Isa, Int8Format<Isa, Unit, Stored>>, Isa::kMr>};

}  // namespace ampengine::kernels::cpu
