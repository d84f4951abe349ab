// How a CPU thread runs the row kernels: its team is the lanes of one vector. See rows/rows.h.
#pragma once

#include "kernels/rows/all.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
struct SimdTeam {
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  template <class Count>
  struct Piece {
    AMPENGINE_INLINE Floats load(const auto* row, float padding = 0) const {
      return Lanes::load(row + index, count, padding);
    }
    AMPENGINE_INLINE void store(auto* row, Floats values) const {
      Lanes::store(row + index, count, values);
    }
    std::int64_t index;
    Count count;
  };

  /// For sums of more terms than fp32 can add without losing the small ones.
  struct LongSum {
    AMPENGINE_INLINE void add(Floats terms) {
      sums += Isa::low_half(terms) + Isa::high_half(terms);
    }
    typename Isa::Doubles sums = {};
  };

  AMPENGINE_INLINE void over(std::int64_t width, const auto& body) const {
    Lanes::over_vectors(
        width, [&]<class Count>(std::int64_t i, Count count) { body(Piece<Count>{i, count}); });
  }
  [[nodiscard]] AMPENGINE_INLINE float sum(Floats values) const { return sum_of_lanes(values); }
  [[nodiscard]] AMPENGINE_INLINE double sum(const LongSum& terms) const {
    return sum_of_lanes(terms.sums);
  }
  [[nodiscard]] AMPENGINE_INLINE float max(Floats values) const {
    float peak = values[0];
    for (int i = 1; i < Lanes::kWidth; ++i) peak = values[i] > peak ? values[i] : peak;
    return peak;
  }
  AMPENGINE_INLINE void sync() const {}
  [[nodiscard]] AMPENGINE_INLINE bool is_first() const { return true; }

  static AMPENGINE_INLINE Floats exp_of_negative(Floats x) { return cpu::exp_of_negative<Isa>(x); }
  static AMPENGINE_INLINE Floats magnitude(Floats x) { return Lanes::magnitude(x); }
  static AMPENGINE_INLINE Floats reciprocal(Floats x) { return 1.0F / x; }
  static AMPENGINE_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
  static AMPENGINE_INLINE Floats if_negative(Floats x, Floats then, Floats otherwise) {
    return x < 0.0F ? then : otherwise;
  }
};

/// The kernel is a copy, so that the compiler knows that no store changes its pointers.
template <class Isa, class Kernel>
__attribute__((flatten, noinline)) void run_items(const Kernel& given, std::int64_t begin,
                                                  std::int64_t end) {
  const Kernel kernel = given;
  for (std::int64_t item = begin; item < end; ++item) kernel(SimdTeam<Isa>{}, item);
}

template <class Isa>
void run_rows(const AnyRowKernel& any, std::int64_t begin, std::int64_t end) {
  visit_typed(any, [&](const auto& kernel) { run_items<Isa>(kernel, begin, end); });
}

}  // namespace ampengine::kernels::cpu
