// Copies blocks of a product's operands into fp32, in the order in which the inner loop reads them.
#pragma once

#include <utility>

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/simd_lanes.h"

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

template <class Isa>
class Packing {
 public:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kWidth = Lanes::kWidth;
  /// Not a power of two, so that the lines of a strip fall into different cache sets.
  static constexpr int kLinePitch = kDepthBlock + 16;

  /// Line after line, `kLinePitch` apart, with zeros up to a multiple of `Strip` lines. The depth
  /// stride must be 1.
  template <int Strip, class S>
  static void along_lines(const Lines<S>& from, float* to) {
    for (int line = 0; line < from.count; ++line, to += kLinePitch) {
      const S* source = from.at(line, 0);
      int k = 0;
      for (; k + kWidth <= from.depth; k += kWidth) Lanes::store(to + k, Lanes::load(source + k));
      for (; k < from.depth; ++k) to[k] = widen(source[k]);
    }
    for (int line = from.count; line % Strip != 0; ++line, to += kLinePitch) {
      memset(to, 0, sizeof(float) * static_cast<std::size_t>(from.depth));
    }
  }

  /// Strip after strip of `Strip` lines, each holding its lines side by side for every k. The last
  /// is filled up with zeros.
  template <int Strip, class S>
  static void across_lines(const Lines<S>& from, float* to) {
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
  static void copy_strips(const Lines<S>& from, int lines, float* to) {
    // A few values of k at a time, so that both the reads and the writes run along cache lines.
    constexpr int kRun = 8;
    for (int first = 0; first < from.depth; first += kRun) {
      const int last = first + kRun < from.depth ? first + kRun : from.depth;
      for (int line = 0; line < lines; line += Strip) {
        float* target = to + line * from.depth + first * Strip;
        const S* source = from.at(line, first);
        for (int k = first; k < last; ++k, target += Strip, source += from.depth_stride) {
          __builtin_prefetch(source + kRun * from.depth_stride);
#pragma GCC unroll 4
          for (int i = 0; i < Strip; i += kWidth) {
            const Floats values = Lanes::load(source + i);
            memcpy(target + i, &values, sizeof(float) * (Strip - i < kWidth ? Strip - i : kWidth));
          }
        }
      }
    }
  }

  template <int Strip, class S>
  static void transpose_strips(const Lines<S>& from, int lines, float* to) {
    const int whole = from.depth / kWidth * kWidth;
    for (int line = 0; line < lines; line += kWidth) {
      float* target = to + line / Strip * Strip * from.depth + line % Strip;
      for (int k = 0; k < whole; k += kWidth) {
        Floats square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) square[i] = Lanes::load(from.at(line + i, k));
        transpose(square, std::make_index_sequence<kWidth>());
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i)
          Lanes::store(target + std::ptrdiff_t{k + i} * Strip, square[i]);
      }
    }
    for (int line = 0; line < lines; line += Strip) gather_strip<Strip>(from, line, whole, to);
  }

  template <int Strip, class S>
  static void gather_strip(const Lines<S>& from, int line, int first_k, float* to) {
    to += line * from.depth;
    for (int k = first_k; k < from.depth; ++k) {
      for (int i = 0; i < Strip; ++i) {
        to[k * Strip + i] = line + i < from.count ? widen(*from.at(line + i, k)) : 0;
      }
    }
  }

  /// Swaps the off-diagonal blocks of size `Block`, then of half that size, down to single values.
  template <std::size_t Block = kWidth / 2, std::size_t... I>
  static AMPENGINE_INLINE void transpose(Floats (&square)[kWidth],
                                         std::index_sequence<I...> lanes) {
#pragma GCC unroll 16
    for (std::size_t row = 0; row < sizeof...(I); ++row) {
      if ((row & Block) != 0) continue;
      const Floats upper = square[row];
      const Floats lower = square[row + Block];
      square[row] =
          __builtin_shufflevector(upper, lower, ((I & Block) != 0 ? kWidth + I - Block : I)...);
      square[row + Block] =
          __builtin_shufflevector(upper, lower, ((I & Block) != 0 ? kWidth + I : I + Block)...);
    }
    if constexpr (Block > 1) transpose<Block / 2>(square, lanes);
  }
};

}  // namespace ampengine::kernels::cpu
