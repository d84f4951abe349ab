// Copies a block of an operand, (rows, kc), into the order in which the register tile reads it. The
// matmul and attention share this.
#pragma once

#include "kernels/gemm/matrix.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Format>
class Packing {
 public:
  /// The words that hold `kc` values of one row.
  static AMPENGINE_INLINE int words(int kc) { return (kc + kPerWord - 1) / kPerWord; }

  /// Writes (rows, words), with rows of zeros up to a multiple of `Multiple`. The column stride of
  /// `from` must be 1.
  template <int Multiple>
  static void pack_rows(const Matrix& from, int rows, int kc, float* to) {
    Format::with_operand(from, [&]<class S>(const S* data) {
      copy_rows(Values<S>{data, from.row_stride, 1, rows, kc}, to);
    });
    const std::ptrdiff_t pitch = words(kc);
    const int padding = (Multiple - rows % Multiple) % Multiple;
    memset(to + rows * pitch, 0, sizeof(float) * static_cast<std::size_t>(padding * pitch));
  }

  /// Writes (strips, words, `Strip`), with rows of zeros to fill the last strip.
  template <int Strip>
  static void pack_strips(const Matrix& from, int rows, int kc, float* to) {
    static_assert(Strip % kWidth == 0);
    Format::with_operand(from, [&]<class S>(const S* data) {
      const Values<S> values{data, from.row_stride, from.column_stride, rows, kc};
      const int padded_rows = (rows + Strip - 1) / Strip * Strip;
      if (values.row_stride == 1 && (values.k_stride != 1 || rows > kc)) {
        const int whole = rows / kWidth * kWidth;
        copy_strips<Strip>(values, whole, to);
        for (int row = whole; row < padded_rows; row += kWidth)
          gather<Strip>(values, row, copy_short_vectors<Strip>(values, row, to), to);
      } else {
        for (int row = 0; row < padded_rows; row += kWidth) {
          const int done = values.k_stride == 1 ? transpose<Strip>(values, row, to) : 0;
          if (done < kc) gather<Strip>(values, row, done, to);
        }
      }
    });
  }

 private:
  using Lanes = typename Format::Lanes;
  using Floats = typename Format::Floats;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kPerWord = Format::kPerWord;

  template <class S>
  struct Values {
    const S* data;
    std::int64_t row_stride;
    std::int64_t k_stride;
    int rows;
    int kc;

    [[nodiscard]] AMPENGINE_INLINE const S* at(int row, int k) const {
      return data + row * row_stride + k * k_stride;
    }
    /// Whether `count` values from this one on lie before the block's end in memory. They may then
    /// be read, though some belong to other rows or to the gaps between them. Those are cleared
    /// unseen, so it does no harm if another thread is writing them.
    [[nodiscard]] AMPENGINE_INLINE bool can_read(int row, int k, int count) const {
      return (rows - 1 - row) * row_stride + (kc - 1 - k) * k_stride >= count - 1;
    }
  };

  /// Where a row's word for value `k` lies in the strips.
  template <int Strip>
  static AMPENGINE_INLINE std::ptrdiff_t place(int row, int k, int kc) {
    return (std::ptrdiff_t{row} / Strip * words(kc) + k / kPerWord) * Strip + row % Strip;
  }

  template <class S>
  __attribute__((noinline)) static void copy_rows(const Values<S> from, float* to) {
    constexpr int kAhead = 4;  // rows; each is too short for the processor to see it coming
    for (int row = 0; row < from.rows; ++row, to += words(from.kc)) {
      const S* source = from.at(row, 0);
      int k = 0;
      for (; k + kWidth * kPerWord <= from.kc; k += kWidth * kPerWord) {
        __builtin_prefetch(source + kAhead * from.row_stride + k);
        Lanes::store(to + k / kPerWord, Format::load_along_k(source + k));
      }
      for (; k < from.kc; k += kPerWord)
        to[k / kPerWord] = Format::load_word(source + k, 1, from.kc - k);
    }
  }

  template <int Strip, class S>
  __attribute__((noinline)) static void copy_strips(const Values<S> from, int rows, float* to) {
    // A few values of K at a time, so that both the reads and the writes run along cache lines.
    constexpr int kRun = 8;
    constexpr int kAhead = 16;
    constexpr int kCacheLine = 64 / sizeof(S);
    for (int first = 0; first < from.kc; first += kRun) {
      const int last = first + kRun < from.kc ? first + kRun : from.kc;
      for (int row = 0; row < rows; row += kWidth) {
        const S* source = from.data + row + first * from.k_stride;
        if (row % kCacheLine == 0) {
          for (int i = 0; i < kRun; ++i) __builtin_prefetch(source + (kAhead + i) * from.k_stride);
        }
        float* target = to + place<Strip>(row, first, from.kc);
        for (int k = first; k < last; k += kPerWord) {
          Lanes::store(target, Format::load_across_rows(source, from.k_stride, last - k));
          source += kPerWord * from.k_stride;
          target += Strip;
        }
      }
    }
  }

  // Each of the following packs one vector of rows from `row` on. Two of them return how many
  // values along K they could do, and leave the rest to `gather`.

  /// For the last rows, which do not fill a vector, of a block whose rows lie side by side.
  template <int Strip, class S>
  __attribute__((noinline)) static int copy_short_vectors(const Values<S> from, int row,
                                                          float* to) {
    if (row >= from.rows) return 0;
    const auto is_row = Lanes::lane_numbers() < static_cast<std::uint32_t>(from.rows - row);
    float* target = to + place<Strip>(row, 0, from.kc);
    int k = 0;
    for (; k + kPerWord <= from.kc && from.can_read(row, k + kPerWord - 1, kWidth);
         k += kPerWord, target += Strip) {
      const Floats words = Format::load_across_rows(from.at(row, k), from.k_stride, kPerWord);
      Lanes::store(target, is_row ? words : Floats{});
    }
    return k;
  }

  /// For a block whose values follow each other along K. The last square overlaps the one before
  /// it.
  template <int Strip, class S>
  __attribute__((noinline)) static int transpose(const Values<S> from, int row, float* to) {
    constexpr int kStep = kWidth * kPerWord;
    const int kc = from.kc / kPerWord * kPerWord;
    const auto square_at = [&](int k, auto rows, auto words) __attribute__((always_inline)) {
      Floats square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        const S* source = from.data + (row + i) * from.row_stride + k;
        __builtin_prefetch(source + kWidth * from.row_stride, /*for reading*/ 0, /*level 2*/ 2);
        square[i] = i < rows ? Format::load_along_k(source) : Floats{};
      }
      Lanes::transpose(square);
      float* target = to + place<Strip>(row, k, from.kc);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i, target += Strip) {
        if (i < words) Lanes::store(target, square[i]);
      }
    };
    constexpr typename Lanes::Whole kWhole;
    const int rows = from.rows - row;
    if (kc < kStep) {
      if (rows < kWidth || !from.can_read(row + kWidth - 1, 0, kStep)) return 0;
      square_at(0, kWhole, kc / kPerWord);
      return kc;
    }
    for (int next = 0; next < kc; next += kStep) {
      const int k = next + kStep <= kc ? next : kc - kStep;
      rows >= kWidth ? square_at(k, kWhole, kWhole) : square_at(k, rows, kWhole);
    }
    return kc;
  }

  /// Packs value by value, from `first_k` on.
  template <int Strip, class S>
  __attribute__((noinline)) static void gather(const Values<S> from, int row, int first_k,
                                               float* to) {
    float* target = to + place<Strip>(row, first_k, from.kc);
    const int count = from.rows - row < kWidth ? from.rows - row : kWidth;
    for (int k = first_k; k < from.kc; k += kPerWord, target += Strip) {
      Lanes::store(target, Floats{});
      for (int i = 0; i < count; ++i)
        target[i] = Format::load_word(from.at(row + i, k), from.k_stride, from.kc - k);
    }
  }
};

}  // namespace ampengine::kernels::cpu
