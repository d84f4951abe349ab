#pragma once

#include <cstddef>
#include <numeric>

#include "kernels/gemm/format.h"
#include "kernels/gemm/packing.h"

namespace ampengine::kernels::cpu {

/// `Mr` rows by two vectors of sums, which stay in registers: the inner loop of every matmul.
template <class Format, int Mr>
struct RegisterTile {
  using Lanes = typename Format::Lanes;
  using Floats = typename Format::Floats;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kNr = 2 * kWidth;

  /// Word w of row i is `a[i * row_step + w * word_step]`. `b` is (words, `kNr`).
  AMPENGINE_INLINE RegisterTile(const float* a, std::ptrdiff_t row_step, std::ptrdiff_t word_step,
                                const float* b, int words) {
#pragma GCC unroll 4
    for (int w = 0; w < words; ++w, a += word_step, b += kNr)
      add_word(b, [&](int i) { return a + i * row_step; });
  }

  /// `Mr` rows of a packed A. They may lie in two strips, but a run of `kRun` never does.
  struct Rows {
    static constexpr int kRun = std::gcd(Mr, kWidth);

    /// Rows past the end of `a` repeat earlier ones, and nobody reads their sums.
    AMPENGINE_INLINE Rows(const PackedBlock& a, std::int64_t first, std::ptrdiff_t words) {
      for (int run = 0; run < Mr / kRun; ++run) {
        const std::int64_t row = first + std::int64_t{run} * kRun;
        numbers[run] = row < a.rows ? row : first;
        runs[run] = a.words + numbers[run] / kWidth * words * kWidth + numbers[run] % kWidth;
      }
    }
    [[nodiscard]] AMPENGINE_INLINE std::int64_t number(std::ptrdiff_t i) const {
      return numbers[i / kRun] + i % kRun;
    }

    const float* runs[Mr / kRun];
    std::int64_t numbers[Mr / kRun];
  };

  /// `b` is the start of a strip.
  AMPENGINE_INLINE RegisterTile(const Rows& a, const float* b, std::ptrdiff_t words) {
#pragma GCC unroll 4
    for (std::ptrdiff_t at = 0; at < words * kWidth; at += kWidth) add_word_at(a, b, at);
  }

  /// For the words from `begin` up to `end`, at least one. Each row's sums start at `left` and
  /// `right`.
  AMPENGINE_INLINE RegisterTile(const Rows& a, const float* b, std::ptrdiff_t begin,
                                std::ptrdiff_t end, Floats left, Floats right) {
    each([&](auto /*row*/, int column, Floats& sum) { sum = column == 0 ? left : right; });
    // In any other form of this loop, GCC keeps two copies of the sums and runs out of registers.
    std::ptrdiff_t at = begin * kWidth;
    do {
      add_word_at(a, b, at);
    } while ((at += kWidth) < end * kWidth);
  }

  /// Calls `use(row, column, sums)` for each vector.
  AMPENGINE_INLINE void each(const auto& use) {
#pragma GCC unroll 16
    for (int i = 0; i < Mr; ++i) {
      use(std::ptrdiff_t{i}, 0, sums[i][0]);
      use(std::ptrdiff_t{i}, kWidth, sums[i][1]);
    }
  }

  Floats sums[Mr][2] = {};

 private:
  AMPENGINE_INLINE void add_word_at(const Rows& a, const float* b, std::ptrdiff_t at) {
    add_word(b + 2 * at, [&](int i) { return a.runs[i / Rows::kRun] + at + i % Rows::kRun; });
  }
  AMPENGINE_INLINE void add_word(const float* b, const auto& word_of_row) {
    const Floats left = Lanes::load(b);
    const Floats right = Lanes::load(b + kWidth);
#pragma GCC unroll 16
    for (int i = 0; i < Mr; ++i) {
      Format::multiply_add(sums[i], Lanes::broadcast_word(word_of_row(i)), left, right);
    }
  }
};

/// `GemmFormat::multiply`, from a function that does it for one run of `Mr` rows.
template <class Kernel, int Mr>
__attribute__((flatten)) void multiply_runs(const PackedBlock& a, const PackedBlock& b, int row,
                                            const TileSums& sums, bool accumulate) {
  TileSums run = sums;
  for (const int end = row + sums.rows; row < end; row += Mr, run.data += Mr * run.stride)
    Kernel::multiply_run(a, b, row, run, accumulate);
}

/// The `GemmFormat` of a format whose words hold the values themselves, and whose sums are fp32.
template <class Format>
class FormatWithoutScales {
 public:
  static constexpr GemmFormat describe(const char* name) {
    return {.name = name,
            .mr = kMr,
            .nr = Tile::kNr,
            .kc = kWords * Format::kPerWord,
            .values_per_word = Format::kPerWord,
            .group = 0,
            .tolerance = 0,
            .pack_a = pack<Tile::kWidth>,
            .pack_b = pack<Tile::kNr>,
            .multiply = multiply_runs<FormatWithoutScales, kMr>};
  }

  static AMPENGINE_INLINE void multiply_run(const PackedBlock& a, const PackedBlock& b, int row,
                                            const TileSums& sums, bool accumulate) {
    const std::ptrdiff_t words = Packing<Format>::words(a.kc);
    const typename Tile::Rows rows(a, row, words);
    for (int column = 0; column < sums.columns; column += Tile::kNr) {
      Tile tile(rows, b.words + column * words, words);
      tile.each([&, to = sums.data + column, stride = sums.stride](auto i, int j, auto x) {
        Lanes::store(to + i * stride + j, accumulate ? x + Lanes::load(to + i * stride + j) : x);
      });
    }
  }

 private:
  using Lanes = typename Format::Lanes;
  static constexpr int kMr = Format::Isa::kMr;
  using Tile = RegisterTile<Format, kMr>;
  /// The two strips that hold a tile's rows of A then take half of a level 1 cache of 32 KiB.
  static constexpr int kWords = Tile::kWidth > 8 && kMr != Tile::Rows::kRun ? 128 : 256;

  template <int Strip>
  static bool pack(const Matrix& from, const PackedBlock& to) {
    Packing<Format>::template pack_strips<Strip>(from, to.rows, to.kc, to.words);
    return true;
  }
};

}  // namespace ampengine::kernels::cpu
