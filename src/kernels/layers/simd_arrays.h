// Casts and sums of fp32, fp16 and bf16 arrays, with fp32 arithmetic.
#pragma once

#include <cstdint>

#include "kernels/cpu/instruction_set.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class Arrays {
 public:
  __attribute__((flatten)) static void cast(Array from, Array to, std::int64_t size) {
    with_type(from.data, from.dtype, [&](const auto* source) {
      with_type(to.data, to.dtype, [&](auto* target) {
        Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
          Lanes::store(target + i, count, Lanes::load(source + i, count, 0));
        });
      });
    });
  }

  static void copy_matrix(const Matrix& from, const Matrix& to, int rows, int columns) {
    const auto is_dense = [](const Matrix& x, int length) {
      return x.column_stride == 1 && x.row_stride == length;
    };
    if ((is_dense(from, columns) && is_dense(to, columns)) ||
        (is_dense(from.t(), rows) && is_dense(to.t(), rows))) {
      return cast({from.data, from.dtype}, {to.data, to.dtype}, std::int64_t{rows} * columns);
    }
    constexpr int kShortestToTranspose = 3;
    if (rows >= kShortestToTranspose && columns >= kShortestToTranspose) {
      if (from.column_stride == 1 && to.column_stride != 1 && to.row_stride == 1)
        return transpose(from, to, rows, columns);
      if (from.row_stride == 1 && from.column_stride != 1 && to.column_stride == 1)
        return transpose(from.t(), to.t(), columns, rows);  // NOLINT(*-suspicious-call-argument)
    }
    // Vectors run along the rows, unless they would be fuller or denser along the columns.
    const auto cost = [](const Matrix& x, const Matrix& y, int length) {
      if (length < Lanes::kWidth) return 2 * Lanes::kWidth - length;
      return x.column_stride == 1 && y.column_stride == 1 ? 0 : 1;
    };
    if (cost(from.t(), to.t(), rows) < cost(from, to, columns))
      return copy_matrix(from.t(), to.t(), /*rows=*/columns, /*columns=*/rows);
    with_type(from.data, from.dtype, [&](const auto* source) {
      with_type(to.data, to.dtype, [&](auto* target) {
        for (int i = 0; i < rows; ++i) {
          Lanes::copy(source + i * from.row_stride, from.column_stride, target + i * to.row_stride,
                      to.column_stride, columns, from.row_stride);
        }
      });
    });
  }

  __attribute__((flatten)) static void gather_runs(const BF16* from, const std::int64_t* offsets,
                                                   int count, int length, BF16* to,
                                                   std::int64_t pitch) {
    constexpr int kHalf = Lanes::kWidth;  // 16-bit values in half a vector
    // The last piece of a run overlaps the one before it.
    const auto in_pieces = [&]<int Size>() {
      for (int i = 0; i < count; ++i, to += pitch) {
        const BF16* const run = from + offsets[i];
        for (int at = 0; at < length - Size; at += Size)
          memcpy(to + at, run + at, sizeof(BF16[Size]));
        memcpy(to + length - Size, run + length - Size, sizeof(BF16[Size]));
      }
    };
    if (length >= 2 * kHalf) return in_pieces.template operator()<2 * kHalf>();
    if (length >= kHalf) return in_pieces.template operator()<kHalf>();
    if (length >= 4) return in_pieces.template operator()<4>();
    in_pieces.template operator()<1>();
  }

  __attribute__((flatten)) static bool is_cast_of(const float* wide, Array cast,
                                                  std::int64_t size) {
    typename Isa::Words differences = {};
    with_type(cast.data, cast.dtype, [&]<class S>(const S* stored) {
      Lanes::over_vectors(size, [&](std::int64_t i, auto count) {
        S rounded[Lanes::kWidth];
        Lanes::store(rounded, count, Lanes::load(wide + i, count, 0));
        differences |= Lanes::bits(Lanes::load(rounded, count, 0)) ^
                       Lanes::bits(Lanes::load(stored + i, count, 0));
      });
    });
    std::uint32_t any = 0;
    for (int i = 0; i < Lanes::kWidth; ++i) any |= differences[i];
    return any == 0;
  }

  __attribute__((flatten)) static void add_rows(Array rows, std::int64_t count, std::int64_t stride,
                                                float* sums, std::int64_t width) {
    constexpr std::int64_t kTogether = 8;  // rows, each a stream that the processor prefetches
    with_type(rows.data, rows.dtype, [&](const auto* data) {
      for (std::int64_t first = 0; first < count; first += kTogether) {
        const std::int64_t last = first + kTogether < count ? first + kTogether : count;
        Lanes::over_vectors(width, [&](std::int64_t i, auto lanes) {
          Floats sum = {};
          for (std::int64_t row = first; row < last; ++row)
            sum += Lanes::load(data + row * stride + i, lanes, 0);
          Lanes::store(sums + i, lanes, Lanes::load(sums + i, lanes, 0) + sum);
        });
      }
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  /// `from` is dense along its rows, and `to` along its columns.
  __attribute__((flatten, noinline)) static void transpose(const Matrix from, const Matrix to,
                                                           int rows, int columns) {
    with_type(from.data, from.dtype, [&](const auto* source) {
      with_type(to.data, to.dtype, [&](auto* target) {
        const auto square_at = [&](std::int64_t row, std::int64_t column, auto height, auto width) {
          Floats square[Lanes::kWidth];
#pragma GCC unroll 16
          for (int i = 0; i < Lanes::kWidth; ++i) {
            square[i] = i < height
                            ? Lanes::load(source + (row + i) * from.row_stride + column, width, 0)
                            : Floats{};
          }
          Lanes::transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < Lanes::kWidth; ++i) {
            if (i < width)
              Lanes::store(target + (column + i) * to.column_stride + row, height, square[i]);
          }
        };
        Lanes::over_vectors(rows, [&](std::int64_t row, auto height) {
          Lanes::over_vectors(columns, [&](std::int64_t column, auto width) {
            square_at(row, column, height, width);
          });
        });
      });
    });
  }
};

}  // namespace ampengine::kernels::cpu
