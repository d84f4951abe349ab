#pragma once

#include "kernels/scalar_lanes.h"

namespace ampengine::kernels::cuda {

/// A few values in one CUDA thread's registers, with element-wise arithmetic.
template <class T, int N>
struct Pack {
  T at[N];
};

#define AMPENGINE_PACK_OPERATOR(op)                                                   \
  template <class T, int N>                                                           \
  AMPENGINE_INLINE Pack<T, N> operator op(Pack<T, N> left, const Pack<T, N>& right) { \
    AMPENGINE_UNROLL                                                                  \
    for (int i = 0; i < N; ++i) left.at[i] = left.at[i] op right.at[i];               \
    return left;                                                                      \
  }                                                                                   \
  template <class T, int N>                                                           \
  AMPENGINE_INLINE Pack<T, N> operator op(Pack<T, N> left, T right) {                 \
    AMPENGINE_UNROLL                                                                  \
    for (int i = 0; i < N; ++i) left.at[i] = left.at[i] op right;                     \
    return left;                                                                      \
  }
AMPENGINE_PACK_OPERATOR(+)
AMPENGINE_PACK_OPERATOR(-)
AMPENGINE_PACK_OPERATOR(*)
AMPENGINE_PACK_OPERATOR(/)
#undef AMPENGINE_PACK_OPERATOR

/// The unit of a 128-bit access. On the host its alignment lets UBSan see a misaligned one.
struct __attribute__((aligned(16), may_alias)) Word {
  std::uint32_t x, y, z, w;
};

/// Lanes that move `N` elements with 128-bit accesses. Addresses must be 16-byte aligned.
template <class T, int N>
class PackLanes {
 public:
  using Values = Pack<T, N>;

  template <class Stored>
  static AMPENGINE_INLINE Values load(const Stored* from) {
    constexpr int kPerWord = sizeof(Word) / sizeof(Stored);
    Values values;
    AMPENGINE_UNROLL
    for (int first = 0; first < N; first += kPerWord) {
      const auto stored = same_bits<Pack<Stored, kPerWord>>(load_word(from + first));
      AMPENGINE_UNROLL
      for (int i = 0; i < kPerWord; ++i) values.at[first + i] = widen(stored.at[i]);
    }
    return values;
  }

  template <class Stored>
  static AMPENGINE_INLINE void store(Stored* to, const Values& values) {
    constexpr int kPerWord = sizeof(Word) / sizeof(Stored);
    AMPENGINE_UNROLL
    for (int first = 0; first < N; first += kPerWord) {
      Pack<Stored, kPerWord> stored;
      AMPENGINE_UNROLL
      for (int i = 0; i < kPerWord; ++i) narrow(values.at[first + i], stored.at[i]);
      store_word(to + first, same_bits<Word>(stored));
    }
  }

  static AMPENGINE_INLINE Values root(Values values) {
    AMPENGINE_UNROLL
    for (T& value : values.at) value = ScalarLanes<T>::root(value);
    return values;
  }

  AMPENGINE_INLINE void add_squares(const Values& values) {
    AMPENGINE_UNROLL
    for (const T value : values.at) scalar.add_squares(value);
  }
  AMPENGINE_INLINE void add_direction_squares(const Values& values) {
    AMPENGINE_UNROLL
    for (const T value : values.at) scalar.add_direction_squares(value);
  }
  AMPENGINE_INLINE void add_peak(const Values& values) {
    AMPENGINE_UNROLL
    for (const T value : values.at) scalar.add_peak(value);
  }

  /// Holds the sums, and serves for the elements that do not fill a pack.
  ScalarLanes<T> scalar;

 private:
  // The intrinsics keep the access whole and in global memory: the compiler cannot tell where a
  // pointer read from a table points. Each element is used once, so L1 is bypassed.
  static AMPENGINE_INLINE Word load_word(const void* from) {
#ifdef __CUDA_ARCH__
    return same_bits<Word>(__ldcg(static_cast<const uint4*>(from)));
#else
    return *static_cast<const Word*>(from);
#endif
  }
  static AMPENGINE_INLINE void store_word(void* to, Word word) {
#ifdef __CUDA_ARCH__
    __stcg(static_cast<uint4*>(to), same_bits<uint4>(word));
#else
    *static_cast<Word*>(to) = word;
#endif
  }
};

}  // namespace ampengine::kernels::cuda
