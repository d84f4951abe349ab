#pragma once

#include <cmath>

#include "kernels/gemm/epilogue.h"
#include "kernels/layers/simd_activations.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

/// Runs an `Epilogue` on a few rows of sums that are in the level 1 cache, and overwrites them.
/// With no `out`, it only takes their norms.
template <class Isa>
class SimdEpilogue {
 public:
  static void run(const Epilogue& epilogue, const TileSums& sums, const SquaredNorms& norms) {
    if (epilogue.addend.data != nullptr) {
      with_type(epilogue.addend.data, epilogue.addend.dtype,
                [&](const auto* addend) { scale_and_add<true>(epilogue, addend, sums, norms); });
    } else if (epilogue.alpha != 1 || epilogue.overflows_as_fp16 || norms.rows != nullptr) {
      scale_and_add<false>(epilogue, sums.data, sums, norms);
    }
    if (epilogue.out.data == nullptr) return;
    with_type(epilogue.out.data, epilogue.out.dtype, [&](auto* out) {
      epilogue.gelu ? store_gelu(epilogue, out, sums) : store(epilogue, out, sums);
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  /// Where row `i` of the sums starts in one of the epilogue's matrices.
  static AMPENGINE_INLINE std::int64_t offset(const Epilogue& epilogue, const Matrix& matrix,
                                              const TileSums& sums, int i) {
    const std::int64_t row = sums.first_row + i;
    return (epilogue.row_numbers != nullptr ? epilogue.row_numbers[row] : row) * matrix.row_stride +
           sums.first_column * matrix.column_stride;
  }

  template <bool HasAddend, class S>
  __attribute__((noinline)) static void scale_and_add(const Epilogue& epilogue, const S* addend,
                                                      const TileSums sums,
                                                      const SquaredNorms norms) {
    constexpr float kRoundsToInfinity = 65520;
    const float alpha = epilogue.alpha;
    const float beta = epilogue.beta;
    const bool overflows = epilogue.overflows_as_fp16;
    for (int i = 0; i < sums.rows; ++i) {
      float* const row = sums.data + i * sums.stride;
      Floats row_squares = {};
      const auto body = [&](std::int64_t j, [[maybe_unused]] auto count,
                            [[maybe_unused]] auto stride, [[maybe_unused]] const S* from) {
        const Floats sum = Lanes::load(row + j);
        const Floats product = sum * alpha;
        Floats result = product;
        if (overflows)
          result = Lanes::magnitude(sum) >= kRoundsToInfinity ? sum * INFINITY : result;
        if constexpr (HasAddend) result += Lanes::gather(from + j * stride, stride, count) * beta;
        Lanes::store(row + j, result);
        if (norms.rows == nullptr) return;
        // An error must be small beside the product, and beside what an addend leaves of it.
        Floats squares = product * product;
        if constexpr (HasAddend) squares = Isa::min(result * result, squares);
        row_squares += squares;
        Lanes::store(norms.columns + j, Lanes::load(norms.columns + j) + squares);
      };
      const S* const from = addend + (HasAddend ? offset(epilogue, epilogue.addend, sums, i) : 0);
      Lanes::over_strided(sums.columns, HasAddend ? epilogue.addend.column_stride : 1,
                          [&](std::int64_t j, auto count, auto stride)
                              __attribute__((always_inline)) { body(j, count, stride, from); });
      if (norms.rows != nullptr) norms.rows[i] = sum_of_lanes(row_squares);
    }
  }

  template <class S>
  __attribute__((noinline)) static void store(const Epilogue& epilogue, S* out,
                                              const TileSums sums) {
    for (int i = 0; i < sums.rows; ++i) {
      Lanes::copy(sums.data + i * sums.stride, 1, out + offset(epilogue, epilogue.out, sums, i),
                  epilogue.out.column_stride, sums.columns);
    }
  }

  template <class S>
  __attribute__((noinline)) static void store_gelu(const Epilogue& epilogue, S* out,
                                                   const TileSums sums) {
    for (int i = 0; i < sums.rows; ++i) {
      float* const row = sums.data + i * sums.stride;
      for (int j = 0; j < sums.columns; j += Lanes::kWidth)
        Lanes::store(row + j, Lanes::template rounded_to<S>(Lanes::load(row + j)));
      if (const Matrix& before = epilogue.before_gelu; before.data != nullptr) {
        Lanes::copy(row, 1, static_cast<S*>(before.data) + offset(epilogue, before, sums, i),
                    before.column_stride, sums.columns);
      }
      for (int j = 0; j < sums.columns; j += Lanes::kWidth)
        Lanes::store(row + j, Activations<Isa>::gelu_of(Lanes::load(row + j)));
    }
    store(epilogue, out, sums);
  }
};

}  // namespace ampengine::kernels::cpu
