// The inner loops for a product with only a few rows. Packing B would cost more than multiplying
// it, so they read it where it is, and convert it in registers.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class SimdThin {
 public:
  /// Adds a b^T to `sums`. `a` is (sums.rows, kc) and dense, and `b` is (sums.columns, kc). If `b`
  /// is fp32, its values are rounded to `dtype` first.
  static void multiply(const float* a, const Matrix& b, Dtype dtype, int kc, const TileSums& sums) {
    with_type(b.data, b.dtype, [&]<class S>(const S* data) {
      if constexpr (std::is_same_v<S, float>) {
        if (dtype == Dtype::kBF16) return by_row_pairs<BF16>(a, data, b, kc, sums);
        if (dtype == Dtype::kF16) return by_row_pairs<F16>(a, data, b, kc, sums);
      }
      by_row_pairs<float>(a, data, b, kc, sums);
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kWidth = Lanes::kWidth;
  /// Two rows by four vectors are eight independent sums, which keep two FMA units busy.
  static constexpr int kVectors = 4;

  template <class Rounded, class S>
  static void by_row_pairs(const float* a, const S* data, const Matrix& b, int kc, TileSums sums) {
    for (; sums.rows > 1; sums.rows -= 2, sums.data += 2 * sums.stride, a += std::ptrdiff_t{2} * kc)
      multiply_rows<2, Rounded>(a, data, b, kc, sums);
    if (sums.rows == 1) multiply_rows<1, Rounded>(a, data, b, kc, sums);
  }

  template <int Rows, class Rounded, class S>
  __attribute__((noinline, flatten)) static void multiply_rows(const float* a, const S* data,
                                                               const Matrix& b, int kc,
                                                               const TileSums& sums) {
    if (b.column_stride == 1 && kc >= kWidth)
      return along_k<Rows, Rounded>(a, data, b.row_stride, kc, sums);
    int k = 0;
    if (b.row_stride == 1) {
      // Rows shorter than a vector are read with what follows them, as long as that is still `b`.
      const std::int64_t missing = kWidth - sums.columns;
      if (missing <= 0)
        return along_n<Rows, Rounded, kVectors>(a, data, b.column_stride, kc, kc, sums);
      if (b.column_stride > 0 && missing / b.column_stride + 1 < kc) {
        k = kc - static_cast<int>(missing / b.column_stride + 1);
        along_n<Rows, Rounded, 1>(a, data, b.column_stride, kc, k, sums);
      }
    }
    constexpr int kLongestSum = 256;  // as in the register tile; longer ones lose more digits
    for (; k < kc; k += kLongestSum) {
      for (int j = 0; j < sums.columns; j += kWidth) {
        const int count = sums.columns - j < kWidth ? sums.columns - j : kWidth;
        Floats tile[Rows] = {};
        for (int at = k; at < kc && at < k + kLongestSum; ++at) {
          const Floats values = Lanes::template rounded_to<Rounded>(
              Lanes::gather(data + j * b.row_stride + at * b.column_stride, b.row_stride, count));
          for (int i = 0; i < Rows; ++i) tile[i] += values * a[i * kc + at];
        }
        for (int i = 0; i < Rows; ++i) add_to(sums.data + i * sums.stride + j, tile[i]);
      }
    }
  }

  static AMPENGINE_INLINE void add_to(float* sums, Floats values) {
    Lanes::store(sums, Lanes::load(sums) + values);
  }
  /// A row ends on a vector that may overlap the one before it. This clears the lanes that they
  /// share.
  static AMPENGINE_INLINE Floats without_first(int lanes, Floats values) {
    return Lanes::lane_numbers() >= static_cast<std::uint32_t>(lanes) ? values : Floats{};
  }

  /// Dot products, for a `b` whose values follow each other along K.
  template <int Rows, class Rounded, class S>
  static AMPENGINE_INLINE void along_k(const float* a, const S* b, std::int64_t stride, int kc,
                                       const TileSums sums) {
    for (int j = 0; j < sums.columns; j += kVectors) {
      const S* rows[kVectors];
      for (int v = 0; v < kVectors; ++v) rows[v] = b + (j + v < sums.columns ? j + v : j) * stride;
      Floats tile[Rows][kVectors] = {};
      const auto add = [&](std::ptrdiff_t k, const auto& masked) {
        AMPENGINE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          // A row is too short for the processor to see the next one coming.
          __builtin_prefetch(rows[v] + kVectors * stride + k);
          const Floats values =
              masked(Lanes::template rounded_to<Rounded>(Lanes::load(rows[v] + k)));
          for (int i = 0; i < Rows; ++i)
            tile[i][v] += values * masked(Lanes::load(a + k + std::ptrdiff_t{i} * kc));
        }
      };
      for (int k = 0; k + kWidth <= kc; k += kWidth) add(k, [](Floats x) { return x; });
      if (kc % kWidth != 0)
        add(kc - kWidth, [&](Floats x) { return without_first(kWidth - kc % kWidth, x); });
      for (int i = 0; i < Rows; ++i) {
        AMPENGINE_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums.data[i * sums.stride + j + v] += sum_of_lanes(tile[i][v]);
      }
    }
  }

  /// Weighted sums of the first `count` vectors along K, for a `b` whose values follow each other
  /// along N.
  template <int Rows, class Rounded, int Vectors, class S>
  static AMPENGINE_INLINE void along_n(const float* a, const S* b, std::int64_t stride, int kc,
                                       int count, const TileSums sums) {
    const int last = sums.columns > kWidth ? sums.columns - kWidth : 0;
    for (int j = 0; j < sums.columns; j += Vectors * kWidth) {
      int starts[Vectors];
      for (int v = 0; v < Vectors; ++v) starts[v] = j + v * kWidth < last ? j + v * kWidth : last;
      Floats tile[Rows][Vectors] = {};
      for (int k = 0; k < count; ++k) {
        AMPENGINE_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Floats values =
              Lanes::template rounded_to<Rounded>(Lanes::load(b + k * stride + starts[v]));
          for (int i = 0; i < Rows; ++i) tile[i][v] += values * a[i * kc + k];
        }
      }
      AMPENGINE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int overlap = j + v * kWidth - starts[v];
        for (int i = 0; i < Rows && overlap < kWidth; ++i) {
          add_to(sums.data + i * sums.stride + starts[v],
                 overlap == 0 ? tile[i][v] : without_first(overlap, tile[i][v]));
        }
      }
    }
  }
};

}  // namespace ampengine::kernels::cpu
