// Multiplies bf16 or fp16 operands on the int8 units, which are twice as fast as the 16-bit ones.
// It costs an error of about 1% of a result's typical size, so it is only used when asked for.
//
// Each group of a row's values along K shares a scale; no two rows share one. The group first gets
// fixed pseudo-random signs and a Hadamard transform. That rotation is the same for both operands,
// and so cancels in the product, but it spreads an outlier over the group.
#pragma once

#include <cstdint>

#include "kernels/gemm/integer_runs.h"
#include "kernels/gemm/pair_layout.h"

namespace ampengine::kernels::cpu {

/// An instruction set with `dot_int8`, which is like `dot_int16` for four unsigned bytes in `a` and
/// four signed ones in `left` and `right`. It must not saturate.
template <class Isa>
concept HasInt8Unit = requires { &Isa::dot_int8; };

/// A group of 128 or 256 values is rotated as a whole, and another in parts of this many.
inline constexpr int kRotated = 64;
inline constexpr int kInt8Group = 256;
/// For each part of a group: bit k is set if value k changes its sign. Without that, the mean of
/// values with one sign would become an outlier.
inline constexpr std::uint64_t kRotationSigns[] = {0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9,
                                                   0x94d049bb133111eb, 0xd6e8feb86659fd93};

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
    alignas(64) float pairs[kRowsAtOnce * kInt8Group / 2];
    for (int k = 0; k < to.kc; k += kInt8Group) {
      const int count = to.kc - k < kInt8Group ? to.kc - k : kInt8Group;
      for (int first = 0; first < to.rows; first += kRowsAtOnce) {
        const int rows = to.rows - first < kRowsAtOnce ? to.rows - first : kRowsAtOnce;
        Packing<PairLayout<Isa>>::template pack_strips<Strip>(from.from(first, k), rows, count,
                                                              pairs);
        for (int row = 0; row < (rows + Strip - 1) / Strip * Strip; row += kWidth) {
          const std::ptrdiff_t strip = row - row % Strip;
          const std::ptrdiff_t place = k / kInt8Group * to.scale_stride + first + row;
          quantize<Strip>(pairs + strip * ((count + 1) / 2) + row % Strip, count,
                          to.words + (first + strip) * words(to.kc) +
                              std::ptrdiff_t{k} / 4 * Strip + row % Strip,
                          to.scales + place, to.squares + place);
        }
      }
    }
    return true;
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kRowsAtOnce = 96;  // their 16-bit values take 48 KiB of the stack

  /// Without its factor of 1 / sqrt(Size).
  template <int Size>
  static AMPENGINE_INLINE void hadamard(Floats (&x)[Size]) {
    AMPENGINE_UNROLL
    for (int gap = 1; gap < Size; gap *= 2) {
      AMPENGINE_UNROLL
      for (int pair = 0; pair < Size / 2; ++pair) {
        const int i = pair / gap * 2 * gap + pair % gap;
        const Floats sum = x[i] + x[i + gap];
        x[i + gap] = x[i] - x[i + gap];
        x[i] = sum;
      }
    }
  }

  /// The first step for one part of each of a vector of rows: signs, and a transform of each 8
  /// neighbours. Values past `words` pairs are 0.
  template <int Strip>
  static AMPENGINE_INLINE void mix_neighbours(const float* pairs, auto words, std::uint64_t signs,
                                              Floats* to) {
    for (int first = 0; first < kRotated; first += 8) {
      Floats x[8] = {};
      AMPENGINE_UNROLL
      for (int i = 0; i < 8; i += 2, signs >>= 2U) {
        const int word = (first + i) / 2;
        if (word >= words) continue;
        const auto flips =
            static_cast<std::uint32_t>(((signs & 1U) << 15U) | ((signs & 2U) << 30U));
        const WidePair<Isa, Stored> pair(pairs + std::ptrdiff_t{word} * Strip, flips);
        x[i] = pair.first;
        x[i + 1] = pair.second;
      }
      hadamard(x);
      AMPENGINE_UNROLL
      for (int i = 0; i < 8; ++i) to[first + i] = x[i];
    }
  }

  /// Transforms the `Size` values that lie `Gap` apart, all through the group. Returns the largest
  /// magnitudes.
  template <int Size, int Gap>
  static AMPENGINE_INLINE Floats mix(Floats* values, int count) {
    Floats peaks[2] = {};
    for (Floats* const end = values + count; values < end; values += std::ptrdiff_t{Size} * Gap) {
      for (int first = 0; first < Gap; ++first) {
        Floats x[Size];
        AMPENGINE_UNROLL
        for (int i = 0; i < Size; ++i) x[i] = values[first + i * Gap];
        hadamard(x);
        AMPENGINE_UNROLL
        for (int i = 0; i < Size; ++i) {
          values[first + i * Gap] = x[i];
          peaks[i % 2] = Isa::max(peaks[i % 2], Lanes::magnitude(x[i]));
        }
      }
    }
    return Isa::max(peaks[0], peaks[1]);
  }

  /// Converts one group, of `count` values, of a vector of rows.
  template <int Strip>
  __attribute__((noinline, flatten)) static void quantize(const float* pairs, int count, float* to,
                                                          float* scales, float* starts) {
    Floats values[kInt8Group];
    int done = 0;
    for (; done < count; done += kRotated, pairs += std::ptrdiff_t{kRotated} / 2 * Strip) {
      const std::uint64_t signs = kRotationSigns[done / kRotated];
      constexpr std::integral_constant<int, kRotated / 2> kAll;
      count - done >= kRotated
          ? mix_neighbours<Strip>(pairs, kAll, signs, values + done)
          : mix_neighbours<Strip>(pairs, (count - done + 1) / 2, signs, values + done);
    }
    const bool is_whole = done == 2 * kRotated || done == 4 * kRotated;
    if (is_whole) mix<8, 8>(values, done);
    const Floats largest = !is_whole              ? mix<8, 8>(values, done)
                           : done == 2 * kRotated ? mix<2, kRotated>(values, done)
                                                  : mix<4, kRotated>(values, done);
    Floats poison = {};  // an inf or a NaN has reached all of its part
    for (int k = 0; k < done; k += kRotated) poison += values[k] * 0;
    constexpr float kLargest = 127;
    const Floats peak = Lanes::at_least(largest, 0x1p-100F);
    const float growth = __builtin_sqrtf(static_cast<float>(is_whole ? done : kRotated));
    Lanes::store(scales, peak * (1 / (growth * kLargest)) + poison);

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
