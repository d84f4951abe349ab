// Copies blocks of a matmul's operands into the format and order in which the inner loop reads
// them.
#pragma once

#include "kernels/layers/operand_formats.h"

namespace ampengine::kernels::cpu {

/// A block of an operand. A "line" is a row of `a` or a column of `b`.
template <class S>
struct Lines {
  const S* data;
  std::int64_t line_stride;
  std::int64_t depth_stride;
  int count;
  int depth;

  [[nodiscard]] AMPENGINE_INLINE const S* at(int line, int k) const {
    return data + line * line_stride + k * depth_stride;
  }
};

template <class Format>
class Packing {
 public:
  using Lanes = typename Format::Lanes;
  using Floats = typename Format::Floats;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kPerWord = Format::kPerWord;

  /// The words that hold one line of this depth.
  static AMPENGINE_INLINE int words(int depth) { return (depth + kPerWord - 1) / kPerWord; }

  /// Line after line, `pitch` words apart, with zeros up to a multiple of `Strip` lines. The depth
  /// stride must be 1.
  template <int Strip, class S>
  __attribute__((noinline)) static void along_lines(const Lines<S> from, float* to,
                                                    std::ptrdiff_t pitch) {
    constexpr int kAhead = 4;  // lines; each is too short for the processor to see it coming
    for (int line = 0; line < from.count; ++line, to += pitch) {
      const S* source = from.at(line, 0);
      int k = 0;
      for (; k + kWidth * kPerWord <= from.depth; k += kWidth * kPerWord) {
        __builtin_prefetch(source + kAhead * from.line_stride + k);
        Lanes::store(to + k / kPerWord, Format::load_along(source + k));
      }
      for (; k < from.depth; k += kPerWord)
        to[k / kPerWord] = Format::load_word(source + k, 1, from.depth - k);
    }
    for (int line = from.count; line % Strip != 0; ++line, to += pitch) {
      memset(to, 0, sizeof(float) * static_cast<std::size_t>(words(from.depth)));
    }
  }

  /// Strip after strip of `Strip` lines, each holding its lines side by side for every word of the
  /// depth. The last is filled up with zeros.
  template <int Strip, class S>
  static void across_lines(const Lines<S> from, float* to) {
    constexpr int kRead = (Strip + kWidth - 1) / kWidth * kWidth;
    int done = 0;
    if (from.line_stride == 1 && from.count >= kRead) {
      done = (from.count - kRead) / Strip * Strip + Strip;
      copy_strips<Strip>(from, done, to);
    } else if constexpr (Strip % kWidth == 0) {
      if (from.depth_stride == 1) {
        done = from.count / Strip * Strip;
        transpose_strips<Strip>(from, done, to);
      }
    }
    for (; done < from.count; done += Strip) gather_strip<Strip>(from, done, 0, to);
  }

 private:
  template <int Strip, class S>
  __attribute__((noinline)) static void copy_strips(const Lines<S> from, int lines, float* to) {
    // A few values of k at a time, so that both the reads and the writes run along cache lines.
    constexpr int kRun = 8;
    const std::ptrdiff_t line_words = words(from.depth);
    for (int first = 0; first < from.depth; first += kRun) {
      const int last = first + kRun < from.depth ? first + kRun : from.depth;
      for (int line = 0; line < lines; line += Strip) {
        float* target = to + line * line_words + std::ptrdiff_t{first} / kPerWord * Strip;
        for (int k = first; k < last; k += kPerWord, target += Strip) {
          const S* source = from.data + line + k * from.depth_stride;
          for (int i = 0; i < kPerWord; ++i)
            __builtin_prefetch(source + (kRun + i) * from.depth_stride);
#pragma GCC unroll 4
          for (int i = 0; i < Strip; i += kWidth) {
            const Floats values = Format::load_across(source + i, from.depth_stride, last - k);
            memcpy(target + i, &values, sizeof(float) * (Strip - i < kWidth ? Strip - i : kWidth));
          }
        }
      }
    }
  }

  template <int Strip, class S>
  __attribute__((noinline)) static void transpose_strips(const Lines<S> from, int lines,
                                                         float* to) {
    constexpr int kStep = kWidth * kPerWord;
    const int whole = from.depth / kStep * kStep;
    const std::ptrdiff_t line_words = words(from.depth);
    for (int line = 0; line < lines; line += kWidth) {
      float* target = to + line / Strip * line_words * Strip + line % Strip;
      for (int k = 0; k < whole; k += kStep) {
        Floats square[kWidth];
        const S* source = from.data + line * from.line_stride + k;
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i, source += from.line_stride) {
          __builtin_prefetch(source + kWidth * from.line_stride, /*for reading*/ 0, /*level 2*/ 2);
          square[i] = Format::load_along(source);
        }
        Lanes::transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i, target += Strip) Lanes::store(target, square[i]);
      }
    }
    for (int line = 0; line < lines; line += Strip) gather_strip<Strip>(from, line, whole, to);
  }

  template <int Strip, class S>
  __attribute__((noinline)) static void gather_strip(const Lines<S> from, int line, int first_k,
                                                     float* to) {
    to += std::ptrdiff_t{line} * words(from.depth) + std::ptrdiff_t{first_k} / kPerWord * Strip;
    const int count = from.count - line < Strip ? from.count - line : Strip;
    for (int k = first_k; k < from.depth; k += kPerWord, to += Strip) {
      memset(to, 0, sizeof(float) * Strip);
      for (int i = 0; i < count; ++i)
        to[i] = Format::load_word(from.at(line + i, k), from.depth_stride, from.depth - k);
    }
  }
};

}  // namespace ampengine::kernels::cpu
