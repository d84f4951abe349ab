#pragma once

#include <cmath>

#include "kernels/layers/simd_packing.h"

namespace ampengine::kernels::cpu {

/// The rows of `a` that are packed side by side: a whole vector, if that is whole register blocks.
template <class Isa>
inline constexpr int kStripRows =
    SimdLanes<Isa>::kWidth % Isa::kBlockRows == 0 ? SimdLanes<Isa>::kWidth : Isa::kBlockRows;

/// One tile of a matmul.
template <class Format>
class TileGemm {
 public:
  static void run(const GemmProblem& gemm, const Tile& tile, TileScratch& scratch) {
    // Equal blocks, so that no short last one pays for a whole pass over the sums.
    constexpr int kMost = kDepthBlock * Format::kPerWord;
    constexpr int kUnit = 16 * Format::kPerWord;
    const std::int64_t blocks = (gemm.depth + kMost - 1) / kMost;
    const std::int64_t step = ((gemm.depth + blocks - 1) / blocks + kUnit - 1) / kUnit * kUnit;
    for (std::int64_t k = 0; k < gemm.depth; k += step) {
      const auto depth = static_cast<int>(gemm.depth - k < step ? gemm.depth - k : step);
      float* const packed_b = scratch.b + (tile.packed_b == PackedB::kOneBlockAtATime
                                               ? 0
                                               : k / Format::kPerWord * padded_columns(tile));
      if (const Matrix& b = gemm.b; tile.packed_b != PackedB::kKept) {
        Format::with_operand(b, [&]<class S>(const S* data) {
          const Lines<S> lines{data + offset(b, tile, k, tile.first_column), b.column_stride,
                               b.row_stride, tile.columns, depth};
          Packing<Format>::template across_lines<kColumns>(lines, packed_b);
        });
      }
      for (int row = 0; row < tile.rows; row += kRowBlock) {
        run_block(gemm, tile, {.row = row, .k = k, .depth = depth, .b = packed_b}, scratch);
      }
    }
  }

 private:
  using Isa = typename Format::Isa;
  using Lanes = typename Format::Lanes;
  using Floats = typename Format::Floats;
  static constexpr int kRows = Isa::kBlockRows;
  static constexpr int kStrip = kStripRows<Isa>;
  using Registers = RegisterBlock<Format, kRows>;
  static constexpr int kColumns = Registers::kColumns;
  static_assert(kRowBlock % kStrip == 0 && kMostTileRows % kStrip == 0);
  static_assert(kMostTileColumns % kColumns == 0);
  using Sums = float[kRows][kColumns];

  struct Block {
    int row;
    std::int64_t k;
    int depth;
    const float* b;
  };

  /// The work of one register block.
  struct Piece {
    const float* a;
    const float* b;
    int words;
    Sums* kept;  ///< Its sums from one block of the depth to the next.
    bool first;
    bool last;
    int row;  ///< In the tile, as is the column.
    int column;
  };

  static AMPENGINE_INLINE std::ptrdiff_t padded_columns(const Tile& tile) {
    return std::ptrdiff_t{(tile.columns + kColumns - 1) / kColumns} * kColumns;
  }
  static AMPENGINE_INLINE std::int64_t offset(const Matrix& matrix, const Tile& tile,
                                              std::int64_t row, std::int64_t column) {
    return tile.batch * matrix.batch_stride + row * matrix.row_stride +
           column * matrix.column_stride;
  }
  static AMPENGINE_INLINE std::int64_t corner(const Matrix& matrix, const Tile& tile,
                                              const Piece& piece) {
    return offset(matrix, tile, tile.first_row + piece.row, tile.first_column + piece.column);
  }

  static void run_block(const GemmProblem& gemm, const Tile& tile, const Block& block,
                        TileScratch& scratch) {
    const Matrix& a = gemm.a;
    const int rows = tile.rows - block.row < kRowBlock ? tile.rows - block.row : kRowBlock;
    // `a` is read one word at a time, so either order serves, and it is never transposed.
    const bool by_rows = a.column_stride == 1;
    Format::with_operand(a, [&]<class S>(const S* data) {
      const Lines<S> lines{data + offset(a, tile, tile.first_row + block.row, block.k),
                           a.row_stride, a.column_stride, rows, block.depth};
      if (by_rows) {
        Packing<Format>::template along_lines<kRows>(lines, scratch.a, kRowPitch);
      } else {
        Packing<Format>::template across_lines<kStrip>(lines, scratch.a);
      }
    });

    const std::ptrdiff_t words = Packing<Format>::words(block.depth);
    auto* kept = reinterpret_cast<Sums*>(scratch.sums + block.row * padded_columns(tile));
    for (int column = 0; column < tile.columns; column += kColumns) {
      for (int row = 0; row < rows; row += kRows, ++kept) {
        const Piece piece{.a = scratch.a + (by_rows ? std::ptrdiff_t{row} * kRowPitch
                                                    : row / kStrip * words * kStrip + row % kStrip),
                          .b = block.b + column * words,
                          .words = static_cast<int>(words),
                          .kept = kept,
                          .first = block.k == 0,
                          .last = block.k + block.depth == gemm.depth,
                          .row = block.row + row,
                          .column = column};
        by_rows ? multiply<kRowPitch, 1>(gemm, tile, piece)
                : multiply<1, kStrip>(gemm, tile, piece);
      }
    }
  }

  template <int RowStep, int WordStep>
  __attribute__((noinline, flatten)) static void multiply(const GemmProblem& gemm, const Tile& tile,
                                                          const Piece& piece) {
    Sums& kept = *piece.kept;
    if (!piece.first || !piece.last) {
#pragma GCC unroll 16
      for (const auto& line : kept) {
        __builtin_prefetch(line);
        __builtin_prefetch(line + kColumns - 1);
      }
    }
    if (piece.last) prefetch_output(gemm.out, tile, piece);
    Registers block(piece.a, RowStep, WordStep, piece.b, piece.words);
    if (!piece.first) block.each([&](auto i, int j, Floats& x) { x += Lanes::load(kept[i] + j); });
    if (!piece.last)
      return block.each([&](auto i, int j, Floats x) { Lanes::store(kept[i] + j, x); });

    if (const float alpha = gemm.alpha; alpha != 1)
      block.each([&](auto /*i*/, int /*j*/, Floats& x) { x *= alpha; });
    if (gemm.overflows_as_fp16) {
      constexpr float kRoundsToInfinity = 65520;
      block.each([&](auto /*i*/, int /*j*/, Floats& x) {
        x = Lanes::magnitude(x) >= kRoundsToInfinity ? x * INFINITY : x;
      });
    }
    const Matrix& addend = gemm.addend;
    if (tile.rows - piece.row < kRows || tile.columns - piece.column < kColumns ||
        (addend.data != nullptr && addend.column_stride != 1)) {
      alignas(64) Sums sums;
      block.each([&](auto i, int j, Floats x) { Lanes::store(sums[i] + j, x); });
      return write_edge(gemm, tile, piece, sums);
    }
    if (addend.data != nullptr) {
      with_type(addend.data, addend.dtype, [&](const auto* data) {
        data += corner(addend, tile, piece);
        block.each([&, stride = addend.row_stride, beta = gemm.beta](auto i, int j, Floats& x) {
          x += Lanes::load(data + i * stride + j) * beta;
        });
      });
    }
    with_type(gemm.out.data, gemm.out.dtype, [&](auto* data) {
      data += corner(gemm.out, tile, piece);
      block.each([&, stride = gemm.out.row_stride](auto i, int j, Floats x) {
        Lanes::store(data + i * stride + j, x);
      });
    });
  }

  static void prefetch_output(const Matrix& out, const Tile& tile, const Piece& piece) {
    with_type(out.data, out.dtype, [&](const auto* data) {
      data += corner(out, tile, piece);
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i, data += out.row_stride) {
        if (sizeof(*data) * kColumns > 64) __builtin_prefetch(data, /*for writing*/ 1);
        __builtin_prefetch(data + kColumns - 1, /*for writing*/ 1);
      }
    });
  }

  /// Writes a register block that reaches past the tile's edges, or has a strided addend.
  __attribute__((noinline)) static void write_edge(const GemmProblem& gemm, const Tile& tile,
                                                   const Piece& piece, Sums& sums) {
    const int rows = tile.rows - piece.row < kRows ? tile.rows - piece.row : kRows;
    const int columns =
        tile.columns - piece.column < kColumns ? tile.columns - piece.column : kColumns;
    if (const Matrix& addend = gemm.addend; addend.data != nullptr) {
      with_type(addend.data, addend.dtype, [&](const auto* data) {
        data += corner(addend, tile, piece);
        for (int i = 0; i < rows; ++i, data += addend.row_stride) {
          for (int j = 0; j < columns; ++j)
            sums[i][j] += widen(data[j * addend.column_stride]) * gemm.beta;
        }
      });
    }
    with_type(gemm.out.data, gemm.out.dtype, [&](auto* data) {
      data += corner(gemm.out, tile, piece);
      for (int i = 0; i < rows; ++i, data += gemm.out.row_stride) {
        Lanes::over_vectors(columns, [&](std::int64_t j, auto count) {
          Lanes::store(data + j, count, Lanes::load(sums[i] + j));
        });
      }
    });
  }
};

template <class Isa>
void multiply_tile(const GemmProblem& gemm, const Tile& tile, TileScratch& scratch) {
  with_format<Isa>(gemm.a.dtype, gemm.b.dtype,
                   [&]<class Format>(Format) { TileGemm<Format>::run(gemm, tile, scratch); });
}

}  // namespace ampengine::kernels::cpu
