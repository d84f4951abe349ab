#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/tables.h"

namespace ampengine::kernels {

/// "Lanes" give a pass its loads, stores, square root and running sums. These are one element
/// wide; the SIMD and CUDA ones have the same members. Sums are kept in fp64, where no square of
/// an fp32 value overflows or vanishes.
template <class T>
class ScalarLanes {
 public:
  using Floats = T;
  using Words = std::uint32_t;
  static constexpr int kWidth = 1;

  template <class Stored>
  static AMPENGINE_INLINE T load(const Stored* from) {
    return widen(*from);
  }
  template <class Stored>
  static AMPENGINE_INLINE void store(Stored* to, T value) {
    narrow(static_cast<Real<Stored>>(value), *to);
  }
  /// `fine` where, rounded to `Stored`, it is `coarse`; elsewhere `coarse`.
  template <class Stored>
  static AMPENGINE_INLINE T refine(T coarse, T fine) {
    Stored rounded{};
    narrow(fine, rounded);
    return widen(rounded) == coarse ? fine : coarse;
  }
  static AMPENGINE_INLINE float root(float value) { return sqrtf(value); }
  static AMPENGINE_INLINE double root(double value) { return sqrt(value); }
  static AMPENGINE_INLINE T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

  // For compact state, which is fp32 alone. Whole numbers are 32-bit words in two's complement.
  template <class Byte>
  static AMPENGINE_INLINE std::uint32_t load_bytes(const Byte* from) {
    return static_cast<std::uint32_t>(std::int32_t{*from});
  }
  /// Stores the word's byte number `Which`, the lowest being 0.
  template <unsigned Which, class Byte>
  static AMPENGINE_INLINE void store_byte(Byte* to, std::uint32_t word) {
    *to = static_cast<Byte>(word >> (8 * Which));
  }
  static AMPENGINE_INLINE void store_top_half(BF16* to, std::uint32_t word) {
    to->bits = static_cast<std::uint16_t>(word >> 16U);
  }
  static AMPENGINE_INLINE std::uint32_t lane_numbers() { return 0; }
  static AMPENGINE_INLINE std::uint32_t bits(float value) {
    return same_bits<std::uint32_t>(value);
  }
  static AMPENGINE_INLINE float from_bits(std::uint32_t word) { return same_bits<float>(word); }
  static AMPENGINE_INLINE float to_floats(std::uint32_t word) {
    return static_cast<float>(static_cast<std::int32_t>(word));
  }
  /// Rounds towards 0. The value must be in range.
  static AMPENGINE_INLINE std::uint32_t to_whole(float value) {
    return static_cast<std::uint32_t>(static_cast<std::int32_t>(value));
  }
  static AMPENGINE_INLINE float magnitude(float value) { return fabsf(value); }
  /// These two give the bound for a NaN.
  static AMPENGINE_INLINE float at_most(float value, float bound) {
    return value < bound ? value : bound;
  }
  static AMPENGINE_INLINE float at_least(float value, float bound) {
    return value > bound ? value : bound;
  }
  static AMPENGINE_INLINE float unless_nan(float value, float otherwise) {
    return value == value ? value : otherwise;  // NOLINT(misc-redundant-expression)
  }

  AMPENGINE_INLINE void add_squares(T value) { squares_ += square(value); }
  AMPENGINE_INLINE void add_direction_squares(T value) { direction_squares_ += square(value); }
  AMPENGINE_INLINE void add_peak(T value) {
    const T magnitude = value < 0 ? -value : value;
    peak_ = magnitude > peak_ ? magnitude : peak_;
  }
  [[nodiscard]] AMPENGINE_INLINE Sums sums() const {
    return {.squares = squares_,
            .peak = static_cast<double>(peak_),
            .direction_squares = direction_squares_};
  }

 private:
  static AMPENGINE_INLINE double square(T value) {
    return static_cast<double>(value) * static_cast<double>(value);
  }

  double squares_ = 0;
  double direction_squares_ = 0;
  T peak_ = 0;
};

}  // namespace ampengine::kernels
