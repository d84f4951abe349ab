#pragma once

#include <cstddef>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <utility>

#include "kernels/number_formats.h"
#include "kernels/simd/scalar_lanes.h"

namespace ampengine::kernels::cpu {

/// Calls `use(pointer)` with the address as the type that is stored there.
template <class Use>
AMPENGINE_INLINE void with_type(void* data, Dtype dtype, const Use& use) {
  switch (dtype) {  // no default, so that a new type is a compile error
    case Dtype::kF32:
      return use(static_cast<float*>(data));
    case Dtype::kF16:
      return use(static_cast<F16*>(data));
    case Dtype::kBF16:
      return use(static_cast<BF16*>(data));
    case Dtype::kF64:
      return;  // callers leave fp64 to LibTorch
  }
}

/// An instruction set that multiplies bf16 pairs and rounds to bf16 in hardware. Both take
/// subnormal numbers for 0.
template <class Isa>
concept HasBf16Unit = requires { &Isa::dot_bf16; };

/// An instruction set that can load and store part of a vector.
template <class Isa>
concept HasMasks = requires { &Isa::first_lanes; };

/// Lanes over one instruction set's fp32 vectors. `Isa` gives the vector types `Floats`, `Words`
/// and `Doubles`, all one register wide, and the few operations that have no generic spelling.
template <class Isa>
class SimdLanes {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kWidth = sizeof(Floats) / sizeof(float);

  static AMPENGINE_INLINE Floats load(const float* from) {
    Floats values;
    memcpy(&values, from, sizeof(values));
    return values;
  }
  static AMPENGINE_INLINE Floats load(const F16* from) { return Isa::load_f16(from); }
  static AMPENGINE_INLINE Floats load(const BF16* from) {
    return same_bits<Floats>(Isa::load_halfwords(from) << 16U);
  }

  static AMPENGINE_INLINE void store(float* to, Floats values) {
    memcpy(to, &values, sizeof(values));
  }
  static AMPENGINE_INLINE void store(F16* to, Floats values) { Isa::store_f16(to, values); }
  static AMPENGINE_INLINE void store(BF16* to, Floats values) {
    if constexpr (HasBf16Unit<Isa>) {
      Isa::store_bf16(to, values);
    } else {
      const auto bits = same_bits<Words>(values);
      const Words rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
      // NOLINTNEXTLINE(misc-redundant-expression): false in the lanes that hold NaN
      Isa::store_halfwords(to, values == values ? rounded : Words{} + 0x7fc0U);
    }
  }

  /// `body(index, count)`: the count is `Whole` but for a last, short vector. The loads and stores
  /// below take either.
  using Whole = std::integral_constant<int, kWidth>;
  static AMPENGINE_INLINE void over_vectors(std::int64_t size, const auto& body) {
    std::int64_t i = 0;
    for (; i + kWidth <= size; i += kWidth) body(i, Whole{});
    if (i < size) body(i, static_cast<int>(size - i));
  }
  static AMPENGINE_INLINE Floats load(const auto* from, Whole /*count*/, float /*padding*/) {
    return load(from);
  }
  template <class S>
  static AMPENGINE_INLINE Floats load(const S* from, int count, float padding) {
    S some[kWidth];
    read_first(some, from, count);
    if (__builtin_constant_p(padding) && padding == 0) return load(some);
    return lane_numbers() < static_cast<std::uint32_t>(count) ? load(some) : Floats{} + padding;
  }
  static AMPENGINE_INLINE void store(auto* to, Whole /*count*/, Floats values) {
    store(to, values);
  }
  template <class S>
  static AMPENGINE_INLINE void store(S* to, int count, Floats values) {
    S all[kWidth];
    store(all, values);
    write_first(to, all, count);
  }

  /// These two copy up to `kWidth` values as they are, to or from room for that many. Reading fills
  /// the rest with zeros.
  template <class S>
  static AMPENGINE_INLINE void read_first(S (&all)[kWidth], const S* from, int count) {
    if constexpr (HasMasks<Isa>) {
      Isa::read_first(all, from, count);
    } else {
      memset(all, 0, sizeof(all));
      copy_few(all, from, count);
    }
  }
  template <class S>
  static AMPENGINE_INLINE void write_first(S* to, const S (&all)[kWidth], int count) {
    if constexpr (HasMasks<Isa>) {
      Isa::write_first(to, all, count);
    } else {
      copy_few(to, all, count);
    }
  }

  /// `over_vectors` for values `stride` apart: `body(index, count, stride)`. The stride is `Dense`
  /// if it is 1, so that `gather` is then a plain load.
  using Dense = std::integral_constant<int, 1>;
  static AMPENGINE_INLINE void over_strided(std::int64_t size, std::int64_t stride,
                                            const auto& body) {
    std::int64_t i = 0;
    if (stride == 1) {
      for (; i + kWidth <= size; i += kWidth) body(i, Whole{}, Dense{});
    }
    for (; i < size; i += kWidth)
      body(i, static_cast<int>(size - i < kWidth ? size - i : kWidth), stride);
  }
  /// Lanes past `count` are 0.
  static AMPENGINE_INLINE Floats gather(const auto* from, Dense /*stride*/, Whole /*count*/) {
    return load(from);
  }
  static AMPENGINE_INLINE Floats gather(const auto* from, std::int64_t stride, int count) {
    if (stride == 0 && count == kWidth) return Floats{} + widen(*from);
    return HasMasks<Isa> && stride == 1 ? load(from, count, 0) : gather_lanes(from, stride, count);
  }
  template <class S>
  __attribute__((noinline)) static Floats gather_lanes(const S* from, std::int64_t stride,
                                                       int count) {
    const auto lanes = [&]<int... I>(std::integer_sequence<int, I...>) {
      if constexpr (std::is_same_v<S, float>) {
        return Floats{(I < count ? from[I * stride] : 0.0F)...};
      } else {
        const Words words{(I < count ? from[I * stride].bits : 0U)...};
        return std::is_same_v<S, F16> ? Isa::widen_f16(words) : from_bits(words << 16U);
      }
    };
    return lanes(std::make_integer_sequence<int, kWidth>());
  }

  /// Copies `size` values, and rounds them to the type of `to`. The caller will go on with values
  /// `next` further on, if that is not 0.
  template <class S, class T>
  static AMPENGINE_INLINE void copy(const S* from, std::int64_t from_stride, T* to,
                                    std::int64_t to_stride, std::int64_t size,
                                    std::int64_t next = 0) {
    if (from_stride == 1 && to_stride == 1 && size >= kWidth) {
      for (std::int64_t i = 0; i + kWidth <= size; i += kWidth) {
        if (next != 0) __builtin_prefetch(from + 4 * next + i);
        store(to + i, load(from + i));
      }
      if (size % kWidth != 0) store(to + size - kWidth, load(from + size - kWidth));
      return;
    }
    for (std::int64_t i = 0; i < size; i += kWidth) {
      const auto count = static_cast<int>(size - i < kWidth ? size - i : kWidth);
      T some[kWidth];
      store(some, from_stride == 1 && count == kWidth
                      ? load(from + i)
                      : gather(from + i * from_stride, from_stride, count));
      if (to_stride == 1 && count == kWidth) {
        memcpy(to + i, some, sizeof(some));
      } else if (HasMasks<Isa> && to_stride == 1) {
        write_first(to + i, some, count);
      } else {
        for (int lane = 0; lane < count; ++lane) to[(i + lane) * to_stride] = some[lane];
      }
    }
  }

  /// The values that storing as `Stored` would keep.
  template <class Stored>
  static AMPENGINE_INLINE Floats rounded_to(Floats values) {
    if constexpr (std::is_same_v<Stored, BF16> && !HasBf16Unit<Isa>) {
      // Adding 1.5 x 2^16 times a value's power of two leaves just bf16's bits of it in the sum.
      // Past 2^100 that could overflow, so those values, inf and NaN keep more.
      const Words power = bits(values) & 0x7f800000U;
      const Words capped = power < 0x71800000U ? power : Words{} + 0x71800000U;
      const Floats shift = from_bits(capped + 0x08400000U);
      return (values + shift) - shift;
    } else {
      Stored rounded[kWidth];
      store(rounded, values);
      return load(rounded);
    }
  }

  /// The 32 bits at `from` in every lane. They need not be a float's, and are not touched.
  static AMPENGINE_INLINE Floats broadcast_word(const float* from) {
    const auto fill = [word = *from]<std::size_t... I>(std::index_sequence<I...>) {
      return Floats{(static_cast<void>(I), word)...};
    };
    return fill(std::make_index_sequence<kWidth>());
  }

  static AMPENGINE_INLINE void transpose(Floats (&square)[kWidth]) {
    swap_blocks<kWidth / 2>(square, std::make_index_sequence<kWidth>());
  }

  template <class Stored>
  static AMPENGINE_INLINE Floats refine(Floats coarse, Floats fine) {
    Stored rounded[kWidth];
    store(rounded, fine);
    return load(rounded) == coarse ? fine : coarse;
  }

  static AMPENGINE_INLINE Floats root(Floats values) { return Isa::root(values); }
  static AMPENGINE_INLINE Floats sign(Floats x) { return x > 0 ? 1.0F : x < 0 ? -1.0F : x; }
  static AMPENGINE_INLINE Floats magnitude(Floats values) {
    return same_bits<Floats>(same_bits<Words>(values) & 0x7fffffffU);
  }

  static AMPENGINE_INLINE Words lane_numbers() {
    Words numbers = {};
    for (int i = 0; i < kWidth; ++i) numbers[i] = static_cast<std::uint32_t>(i);
    return numbers;
  }
  static AMPENGINE_INLINE Words bits(Floats values) { return same_bits<Words>(values); }
  static AMPENGINE_INLINE Floats from_bits(Words words) { return same_bits<Floats>(words); }
  static AMPENGINE_INLINE Floats to_floats(Words words) {
    return __builtin_convertvector(same_bits<Integers>(words), Floats);
  }
  static AMPENGINE_INLINE Words to_whole(Floats values) {
    return same_bits<Words>(__builtin_convertvector(values, Integers));
  }
  static AMPENGINE_INLINE Floats at_most(Floats values, float bound) {
    return Isa::min(values, bound - Floats{});
  }
  static AMPENGINE_INLINE Floats at_least(Floats values, float bound) {
    return Isa::max(values, bound - Floats{});
  }
  static AMPENGINE_INLINE Floats unless_nan(Floats values, Floats otherwise) {
    return values == values ? values : otherwise;  // NOLINT(misc-redundant-expression)
  }

  AMPENGINE_INLINE void add_squares(Floats values) { squares_ += square(values); }
  AMPENGINE_INLINE void add_direction_squares(Floats values) {
    direction_squares_ += square(values);
  }
  AMPENGINE_INLINE void add_peak(Floats values) {
    const Floats size = magnitude(values);
    peak_ = size > peak_ ? size : peak_;
  }

  [[nodiscard]] AMPENGINE_INLINE Sums sums() const {
    Sums sum;
    for (int i = 0; i < kWidth / 2; ++i) {
      sum.squares += squares_[i];
      sum.direction_squares += direction_squares_[i];
    }
    for (int i = 0; i < kWidth; ++i) sum.peak = peak_[i] > sum.peak ? peak_[i] : sum.peak;
    return sum;
  }

 private:
  using Doubles = typename Isa::Doubles;
  using Integers = decltype(Floats{} < 0);

  template <class S>
  __attribute__((noinline)) static void copy_few(S* to, const S* from, int count) {
    memcpy(to, from, sizeof(S) * static_cast<std::size_t>(count));
  }

  /// Swaps the off-diagonal blocks of size `Block`, then of half that size, down to single values.
  template <std::size_t Block, std::size_t... I>
  static AMPENGINE_INLINE void swap_blocks(Floats (&rows)[kWidth],
                                           std::index_sequence<I...> lanes) {
#pragma GCC unroll 16
    for (std::size_t row = 0; row < sizeof...(I); ++row) {
      if ((row & Block) != 0) continue;
      const Floats upper = rows[row];
      const Floats lower = rows[row + Block];
      rows[row] =
          __builtin_shufflevector(upper, lower, ((I & Block) != 0 ? kWidth + I - Block : I)...);
      rows[row + Block] =
          __builtin_shufflevector(upper, lower, ((I & Block) != 0 ? kWidth + I : I + Block)...);
    }
    if constexpr (Block > 1) swap_blocks<Block / 2>(rows, lanes);
  }

  static AMPENGINE_INLINE Doubles square(Floats values) {
    const Doubles low = Isa::low_half(values);
    const Doubles high = Isa::high_half(values);
    return low * low + high * high;
  }

  Doubles squares_ = {};
  Doubles direction_squares_ = {};
  Floats peak_ = {};
};

/// Keeps the sums of squares in fp32, at a sixth of the instructions. They can overflow or vanish.
template <class Isa>
class QuickLanes : public SimdLanes<Isa> {
 public:
  using Floats = typename Isa::Floats;

  AMPENGINE_INLINE void add_squares(Floats values) { squares_ += values * values; }
  AMPENGINE_INLINE void add_direction_squares(Floats values) {
    direction_squares_ += values * values;
  }

  [[nodiscard]] AMPENGINE_INLINE Sums sums() const {
    Sums sum;
    for (int i = 0; i < SimdLanes<Isa>::kWidth; ++i) {
      sum.squares += squares_[i];
      sum.direction_squares += direction_squares_[i];
    }
    return sum;
  }

  /// Whether no square overflowed, and those that vanished do not matter.
  static AMPENGINE_INLINE bool in_range(double sum) { return sum > 1e-25 && sum < HUGE_VAL; }

 private:
  Floats squares_ = {};
  Floats direction_squares_ = {};
};

// Arithmetic on vectors that several kernels share.

/// e^x for x <= 0, within two units in the last place. It is 0 below -80, which keeps slow
/// subnormal numbers out of what follows.
template <class Isa>
AMPENGINE_INLINE typename Isa::Floats exp_of_negative(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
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
  const auto two_to_n = same_bits<Floats>((same_bits<typename Isa::Words>(shifted) + 127U) << 23U);
  return x < -80.0F ? Floats{} : series * two_to_n;
}

template <std::size_t Distance, class Vector, std::size_t... I>
AMPENGINE_INLINE Vector add_lanes_apart(Vector values, std::index_sequence<I...> lanes) {
  values += __builtin_shufflevector(values, values, (I ^ Distance)...);
  if constexpr (Distance > 1) return add_lanes_apart<Distance / 2>(values, lanes);
  return values;
}

template <class Vector>
AMPENGINE_INLINE auto sum_of_lanes(Vector values) {
  constexpr std::size_t kLanes = sizeof(values) / sizeof(values[0]);
  return add_lanes_apart<kLanes / 2>(values, std::make_index_sequence<kLanes>())[0];
}

}  // namespace ampengine::kernels::cpu
