#pragma once

#include <cmath>

#include "kernels/tables.h"

namespace ampengine::kernels {

/// "Lanes" give a pass its loads, stores, square root and running sums. These are one element
/// wide; the SIMD and CUDA ones have the same members. Sums are kept in fp64, where no square of
/// an fp32 value overflows or vanishes.
template <class T>
class ScalarLanes {
 public:
  template <class Stored>
  static AMPENGINE_INLINE T load(const Stored* from) {
    return widen(*from);
  }
  template <class Stored>
  static AMPENGINE_INLINE void store(Stored* to, T value) {
    narrow(value, *to);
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

  AMPENGINE_INLINE void add_squares(T value) { squares_ += square(value); }
  AMPENGINE_INLINE void add_direction_squares(T value) { direction_squares_ += square(value); }
  AMPENGINE_INLINE void add_peak(T value) {
    const T magnitude = value < 0 ? -value : value;
    peak_ = magnitude > peak_ ? magnitude : peak_;
  }
  [[nodiscard]] AMPENGINE_INLINE Partial sums() const {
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
