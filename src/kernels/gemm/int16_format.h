// Multiplies bf16 or fp16 operands on the int16 units, which are twice as fast as the fp32 ones.
//
// Each group of a row's values along K shares a scale, and is stored as int16 multiples of it. A
// group's products are summed exactly in int32, and then scaled into the fp32 sums. The only new
// error is thus the rounding of values that are small beside their group. guard.h estimates it.
#pragma once

#include <cstdint>

#include "kernels/gemm/integer_runs.h"
#include "kernels/gemm/pair_layout.h"
#include "kernels/hash.h"

namespace ampengine::kernels::cpu {

/// An instruction set with `dot_int16(first, second, a, left, right)`. To each int32 lane of
/// `first` it adds the dot product of that lane's int16 pairs in `a` and `left`, and to `second` in
/// `a` and `right`.
template <class Isa>
concept HasInt16Unit = requires { &Isa::dot_int16; };

/// How many values share a scale. The integers' norm is fixed, so their size goes with 1 /
/// sqrt(this). 256 leaves ordinary values 11 bits, of which bf16 needs 8. fp16 needs all 11, and
/// gets 12.
template <class Stored>
inline constexpr int kInt16Group = std::is_same_v<Stored, BF16> ? 256 : 64;

/// Turns a block of `Stored` values into integers and scales.
template <class Isa, class Stored>
class Int16Packing {
 public:
  template <int Strip>
  static bool pack(const Matrix& from, const PackedBlock& to) {
    Packing<PairLayout<Isa>>::template pack_strips<Strip>(from, to.rows, to.kc, to.words);
    const std::ptrdiff_t words = (to.kc + 1) / 2;
    // The two operands must not share their dither, or the products of their errors would add up.
    std::uint32_t dither[kMostKc];
    const auto first_draw = static_cast<std::uint32_t>(to.k) + (Strip == kWidth ? 1U : 1U << 31U);
    for (std::uint32_t k = 0; k < 2 * words; k += kWidth) {
      const Words draws = murmur_mix(Lanes::lane_numbers() + (first_draw + k)) >> 16U;
      memcpy(dither + k, &draws, sizeof(draws));
    }
    bool fits = true;
    for (int row = 0; row < (to.rows + Strip - 1) / Strip * Strip; row += kWidth) {
      float* const pairs = to.words + row / Strip * words * Strip + row % Strip;
      for (std::ptrdiff_t first = 0; first < words; first += kGroupWords) {
        const std::ptrdiff_t place = first / kGroupWords * to.scale_stride + row;
        fits &= quantize<Strip>(pairs + first * Strip,
                                words - first < kGroupWords ? words - first : kGroupWords,
                                dither + 2 * first, to.scales + place, to.squares + place);
      }
    }
    return fits;
  }

  static constexpr int kMostKc = 256;
  static constexpr std::ptrdiff_t kGroupWords = kInt16Group<Stored> / 2;

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kWidth = Lanes::kWidth;

  // By the Cauchy-Schwarz inequality, no int32 sum overflows if both norms are below 2^15.5, which
  // is 46,340. Rounding 256 values adds up to 16.
  static constexpr float kLargestNorm = 46300;
  // Within these limits, neither a group's sum of squares nor a product of two scales leaves fp32's
  // range. Larger values are refused. Smaller ones lose bits, which the guard sees.
  static constexpr float kLargestSquares = 0x1p110F;
  static constexpr float kSmallestScale = 0x1p-63F;

  /// Converts one group of a vector of rows in place. Returns false if it holds an inf, a NaN or a
  /// value too large.
  template <int Strip>
  static AMPENGINE_INLINE bool quantize(float* pairs, std::ptrdiff_t words,
                                        const std::uint32_t* dither, float* scales,
                                        float* squared_norms) {
    Floats sums[2] = {};
    Floats peaks[2] = {};
#pragma GCC unroll 2
    for (std::ptrdiff_t w = 0; w < words; ++w) {
      const auto [first, second] = WidePair<Isa, Stored>(pairs + w * Strip);
      sums[0] += first * first;
      sums[1] += second * second;
      peaks[0] = Isa::max(peaks[0], Lanes::magnitude(first));
      peaks[1] = Isa::max(peaks[1], Lanes::magnitude(second));
    }
    const Floats squares = sums[0] + sums[1];
    const Floats peak = Isa::max(peaks[0], peaks[1]);
    if (sum_of_lanes(squares < kLargestSquares ? Floats{} : Floats{} + 1) != 0) return false;

    // The scale is the next power of two above what both limits ask for. All but the small values
    // are then whole multiples of it, and stay exact.
    const Floats bound = Isa::max(Lanes::root(squares) * (1 / kLargestNorm), peak * 0x1p-15F);
    const Floats scale =
        Lanes::at_least(Lanes::from_bits(Lanes::bits(bound) & 0x7f800000U) * 2, kSmallestScale);
    const Floats inverse = 1 / scale;
    Lanes::store(scales, peak == 0 ? Floats{} : scale);
    Lanes::store(squared_norms, squares * inverse * inverse);

    // Rounding to nearest would move many equal values the same way, and their errors would add up.
    // So each value gets 16 fractional bits, and a pseudo-random fraction is added before they are
    // cut off. That fraction depends on the place along K alone, so results repeat bit for bit.
    const Floats to_fixed_point = inverse * 0x1p16F;
#pragma GCC unroll 2
    for (std::ptrdiff_t w = 0; w < words; ++w) {
      const auto [first, second] = WidePair<Isa, Stored>(pairs + w * Strip);
      const Words low = Lanes::to_whole(first * to_fixed_point) + dither[2 * w];
      const Words high = Lanes::to_whole(second * to_fixed_point) + dither[2 * w + 1];
      Lanes::store(pairs + w * Strip, Lanes::from_bits((low >> 16U) | (high & 0xffff0000U)));
    }
    return true;
  }
};

/// `Unit` has the instruction: it is `Isa`, or a variant of it with VNNI that shares its packing.
template <class Isa, class Unit, class Stored>
struct Int16Format {
  static constexpr std::ptrdiff_t kGroupWords = Int16Packing<Isa, Stored>::kGroupWords;
  static constexpr bool kHasStarts = false;
  static AMPENGINE_INLINE std::ptrdiff_t words(int kc) { return (kc + 1) / 2; }
  static AMPENGINE_INLINE void dot(auto&... vectors) { Unit::dot_int16(vectors...); }
};

/// Rounding to bf16 gives an rms error r of 2^-9.2, and to fp16 of 2^-12.2. With ordinary operands,
/// rounding them and the result gives sqrt(3) r, and another error of 3 r would double that; where
/// only the result's rounding counts, sqrt(3) r would. The tolerances, 0.6 r and 1.4 r, leave room
/// for an estimate that is low by chance. fp16's leaves less, as most of its values are exact in
/// int16.
template <class Isa, class Unit, class Stored>
inline constexpr GemmFormat kInt16Format = {
    .name = "int16",
    .mr = Isa::kMr,
    .nr = 2 * SimdLanes<Isa>::kWidth,
    .kc = Int16Packing<Isa, Stored>::kMostKc,
    .values_per_word = 2,
    .group = kInt16Group<Stored>,
    .tolerance = std::is_same_v<Stored, BF16> ? 0x1p-10F : 0x1.3p-12F,
    .pack_a = Int16Packing<Isa, Stored>::template pack<SimdLanes<Isa>::kWidth>,
    .pack_b = Int16Packing<Isa, Stored>::template pack<2 * SimdLanes<Isa>::kWidth>,
    .multiply = multiply_runs<IntegerRuns<Isa, Int16Format<Isa, Unit, Stored>>, Isa::kMr>};

}  // namespace ampengine::kernels::cpu
