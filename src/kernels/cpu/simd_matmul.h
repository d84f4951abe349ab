#pragma once

#include "kernels/cpu/simd_packing.h"

namespace ampengine::kernels::cpu {

/// One tile of a product. The inner loop keeps a block of `kRows` by two vectors in registers.
template <class Isa>
class TileProduct {
 public:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kRows = Isa::kBlockRows;
  static constexpr int kColumns = 2 * kWidth;
  static_assert(kRowBlock % kRows == 0 && kMostTileRows % kRows == 0);
  static_assert(kMostTileColumns % kColumns == 0);

  static void run(const Product& product, const Tile& tile, TileScratch& scratch) {
    // Equal blocks, so that no short last one pays for a whole pass over the sums.
    const std::int64_t blocks = (product.depth + kDepthBlock - 1) / kDepthBlock;
    const std::int64_t step = ((product.depth + blocks - 1) / blocks + 15) / 16 * 16;
    for (std::int64_t k = 0; k < product.depth; k += step) {
      const auto depth = static_cast<int>(product.depth - k < step ? product.depth - k : step);
      const Matrix& b = product.b;
      with_type(b.data, b.dtype, [&]<class S>(const S* data) {
        const Lines<S> lines{data + offset(b, tile, k, tile.first_column), b.column_stride,
                             b.row_stride, tile.columns, depth};
        Packing<Isa>::template across_lines<kColumns>(lines, scratch.b);
      });
      for (int row = 0; row < tile.rows; row += kRowBlock) {
        run_block(product, tile, {.row = row, .k = k, .depth = depth}, scratch);
      }
    }
  }

 private:
  using Sums = float[kRows][kColumns];
  static constexpr int kLinePitch = Packing<Isa>::kLinePitch;

  struct Block {
    int row;
    std::int64_t k;
    int depth;
  };

  static std::int64_t offset(const Matrix& matrix, const Tile& tile, std::int64_t row,
                             std::int64_t column) {
    return tile.batch * matrix.batch_stride + row * matrix.row_stride +
           column * matrix.column_stride;
  }

  static void run_block(const Product& product, const Tile& tile, const Block& block,
                        TileScratch& scratch) {
    const Matrix& a = product.a;
    const int rows = tile.rows - block.row < kRowBlock ? tile.rows - block.row : kRowBlock;
    // `a` is read one value at a time, so either order serves, and it is never transposed.
    const bool by_rows = a.column_stride == 1;
    with_type(a.data, a.dtype, [&]<class S>(const S* data) {
      const Lines<S> lines{data + offset(a, tile, tile.first_row + block.row, block.k),
                           a.row_stride, a.column_stride, rows, block.depth};
      if (by_rows) {
        Packing<Isa>::template along_lines<kRows>(lines, scratch.a);
      } else {
        Packing<Isa>::template across_lines<kRows>(lines, scratch.a);
      }
    });

    const bool first = block.k == 0;
    const bool last = block.k + block.depth == product.depth;
    const int padded_columns = (tile.columns + kColumns - 1) / kColumns * kColumns;
    auto* kept = reinterpret_cast<Sums*>(scratch.sums + std::ptrdiff_t{block.row} * padded_columns);
    for (int column = 0; column < tile.columns; column += kColumns) {
      const float* b = scratch.b + column * block.depth;
      for (int row = 0; row < rows; row += kRows, ++kept) {
        alignas(64) Sums fresh;
        Sums& sums = last ? fresh : *kept;
        const Sums* earlier = first ? nullptr : kept;
        if (last) prefetch_output(product.out, tile, block.row + row, column);
        if (by_rows) {
          multiply<kLinePitch, 1>(scratch.a + std::ptrdiff_t{row} * kLinePitch, b, block.depth,
                                  earlier, sums);
        } else {
          multiply<1, kRows>(scratch.a + row * block.depth, b, block.depth, earlier, sums);
        }
        if (last) write(product, tile, block.row + row, column, sums);
      }
    }
  }

  template <int RowStep, int DepthStep>
  __attribute__((noinline)) static void multiply(const float* a, const float* b, int depth,
                                                 const Sums* earlier, Sums& sums) {
    Floats left[kRows] = {};
    Floats right[kRows] = {};
    if (earlier != nullptr) {
#pragma GCC unroll 16
      for (const auto& line : *earlier) __builtin_prefetch(line);
    }
#pragma GCC unroll 4
    for (int k = 0; k < depth; ++k, a += DepthStep, b += kColumns) {
      const Floats b_left = Lanes::load(b);
      const Floats b_right = Lanes::load(b + kWidth);
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) {
        left[i] += b_left * a[std::ptrdiff_t{i} * RowStep];
        right[i] += b_right * a[std::ptrdiff_t{i} * RowStep];
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
      if (earlier != nullptr) {
        left[i] += Lanes::load((*earlier)[i]);
        right[i] += Lanes::load((*earlier)[i] + kWidth);
      }
      Lanes::store(sums[i], left[i]);
      Lanes::store(sums[i] + kWidth, right[i]);
    }
  }

  static void prefetch_output(const Matrix& out, const Tile& tile, int row, int column) {
    with_type(out.data, out.dtype, [&](const auto* data) {
      data += offset(out, tile, tile.first_row + row, tile.first_column + column);
      for (int i = 0; i < kRows && row + i < tile.rows; ++i) {
        __builtin_prefetch(data + i * out.row_stride + kColumns - 1, /*for writing*/ 1);
      }
    });
  }

  /// The register block at (row, column) of the tile, which may reach past the tile's edges.
  static void write(const Product& product, const Tile& tile, int row, int column, Sums& sums) {
    const int rows = tile.rows - row < kRows ? tile.rows - row : kRows;
    const int columns = tile.columns - column < kColumns ? tile.columns - column : kColumns;
    const auto corner = [&](const Matrix& matrix) {
      return offset(matrix, tile, tile.first_row + row, tile.first_column + column);
    };
    if (product.alpha != 1) {
      for (auto& line : sums) {
        for (float& sum : line) sum *= product.alpha;
      }
    }
    if (const Matrix& addend = product.addend; addend.data != nullptr) {
      with_type(addend.data, addend.dtype, [&](const auto* data) {
        data += corner(addend);
        for (int i = 0; i < rows; ++i, data += addend.row_stride) {
          add_line(data, addend.column_stride, columns, product.beta, sums[i]);
        }
      });
    }
    with_type(product.out.data, product.out.dtype, [&](auto* data) {
      data += corner(product.out);
      for (int i = 0; i < rows; ++i, data += product.out.row_stride) {
        if (columns == kColumns) {
          Lanes::store(data, Lanes::load(sums[i]));
          Lanes::store(data + kWidth, Lanes::load(sums[i] + kWidth));
        } else {
          for (int j = 0; j < columns; ++j) narrow(sums[i][j], data[j]);
        }
      }
    });
  }

  template <class S>
  static void add_line(const S* from, std::int64_t stride, int columns, float beta, float* sums) {
    if (columns == kColumns && stride == 1) {
      for (int j = 0; j < kColumns; j += kWidth) {
        Lanes::store(sums + j, Lanes::load(sums + j) + Lanes::load(from + j) * beta);
      }
    } else {
      for (int j = 0; j < columns; ++j) sums[j] += widen(from[j * stride]) * beta;
    }
  }
};

}  // namespace ampengine::kernels::cpu
