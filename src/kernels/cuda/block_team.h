// The threads of a CUDA block that share a row. See rows/rows.h. Outside CUDA, where tests run this
// without threads, a team is one thread.
#pragma once

#include <cmath>

#include "kernels/cuda/pack_lanes.h"
#include "kernels/rows/rows.h"

namespace ampengine::kernels::cuda {

inline constexpr int kWarpThreads = 32;

struct BlockTeam {
  using Floats = Pack<float, kPieceWidth>;
  /// Rows are read again, so they go through the level 1 cache.
  using Lanes = PackLanes<float, kPieceWidth, /*Cached=*/true>;

  /// Aligned, and moved in accesses of 128 bits.
  struct WholePiece {
    template <class Stored>
    AMPENGINE_INLINE Floats load(const Stored* row, float /*padding*/ = 0) const {
      return Lanes::load(row + index);
    }
    template <class Stored>
    AMPENGINE_INLINE void store(Stored* row, const Floats& values) const {
      Lanes::store(row + index, values);
    }
    std::int64_t index;
  };

  /// Short or misaligned, and moved an element at a time.
  struct LoosePiece {
    template <class Stored>
    AMPENGINE_INLINE Floats load(const Stored* row, float padding = 0) const {
      return each([&](int i) { return i < count ? widen(row[index + i]) : padding; });
    }
    template <class Stored>
    AMPENGINE_INLINE void store(Stored* row, const Floats& values) const {
      AMPENGINE_UNROLL
      for (int i = 0; i < kPieceWidth; ++i) {
        if (i < count) narrow(values.at[i], row[index + i]);
      }
    }
    std::int64_t index;
    int count;
  };

  /// For sums of more terms than fp32 can add without losing the small ones.
  struct LongSum {
    AMPENGINE_INLINE void add(const Floats& terms) { sum += fold(terms, Add{}); }
    double sum = 0;
  };

  /// Neighbouring threads take neighbouring pieces.
  template <class Body>
  AMPENGINE_INLINE void over(std::int64_t width, const Body& body) const {
    const std::int64_t step = std::int64_t{size} * kPieceWidth;
    std::int64_t i = std::int64_t{member} * kPieceWidth;
    for (; aligned && i + kPieceWidth <= width; i += step) body(WholePiece{i});
    for (; i < width; i += step)
      body(LoosePiece{i, width - i < kPieceWidth ? static_cast<int>(width - i) : kPieceWidth});
  }
  [[nodiscard]] AMPENGINE_INLINE float sum(const Floats& values) const {
    return across_block(fold(values, Add{}), Add{});
  }
  [[nodiscard]] AMPENGINE_INLINE double sum(const LongSum& terms) const {
    return across_block(terms.sum, Add{});
  }
  [[nodiscard]] AMPENGINE_INLINE float max(const Floats& values) const {
    return across_block(fold(values, Larger{}), Larger{});
  }
  AMPENGINE_INLINE void sync() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }
  [[nodiscard]] AMPENGINE_INLINE bool is_first() const { return member == 0; }

  static AMPENGINE_INLINE Floats exp_of_negative(const Floats& x) {
    return each([&](int i) { return expf(x.at[i]); });
  }
  static AMPENGINE_INLINE Floats magnitude(const Floats& x) { return Lanes::magnitude(x); }
  static AMPENGINE_INLINE Floats reciprocal(const Floats& x) {
    return each([&](int i) { return 1 / x.at[i]; });
  }
  static AMPENGINE_INLINE Floats larger(const Floats& a, const Floats& b) {
    return each([&](int i) { return Larger{}(a.at[i], b.at[i]); });
  }
  static AMPENGINE_INLINE Floats if_negative(const Floats& x, const Floats& then,
                                             const Floats& otherwise) {
    return each([&](int i) { return x.at[i] < 0 ? then.at[i] : otherwise.at[i]; });
  }

  int member;
  int size;  ///< For a kernel that reduces, the whole block, which is whole warps.
  bool aligned;

 private:
  struct Add {
    template <class T>
    AMPENGINE_INLINE T operator()(T a, T b) const {
      return a + b;
    }
  };
  struct Larger {
    AMPENGINE_INLINE float operator()(float a, float b) const { return a > b ? a : b; }
  };

  template <class Part>
  static AMPENGINE_INLINE Floats each(const Part& part) {
    Floats values;
    AMPENGINE_UNROLL
    for (int i = 0; i < kPieceWidth; ++i) values.at[i] = part(i);
    return values;
  }

  template <class Merge>
  static AMPENGINE_INLINE float fold(const Floats& values, Merge merge) {
    float result = values.at[0];
    AMPENGINE_UNROLL
    for (int i = 1; i < kPieceWidth; ++i) result = merge(result, values.at[i]);
    return result;
  }

  /// Every thread of the block calls it, any number of times, and all get the same bits.
  template <class T, class Merge>
  [[nodiscard]] AMPENGINE_INLINE T across_block(T value, [[maybe_unused]] Merge merge) const {
#ifdef __CUDA_ARCH__
    AMPENGINE_UNROLL
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
      value = merge(value, __shfl_xor_sync(0xffffffffU, value, distance));
    if (size == kWarpThreads) return value;
    __shared__ T of_warps[kWarpThreads];
    __syncthreads();  // until the last call's values have been read
    if (member % kWarpThreads == 0) of_warps[member / kWarpThreads] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < size / kWarpThreads; ++warp) value = merge(value, of_warps[warp]);
#endif
    return value;
  }
};

}  // namespace ampengine::kernels::cuda
