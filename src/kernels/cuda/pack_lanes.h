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

/// The units of a 128-bit and a 64-bit access. On the host their alignment lets UBSan see a
/// misaligned one.
struct __attribute__((aligned(16), may_alias)) Word {
  std::uint32_t x, y, z, w;
};
struct __attribute__((aligned(8), may_alias)) HalfWord {
  std::uint32_t x, y;
};

/// Lanes that move `N` elements with one access, to which the address must be aligned.
template <class T, int N>
class PackLanes {
 public:
  using Values = Pack<T, N>;

  template <class Stored>
  static AMPENGINE_INLINE Values load(const Stored* from) {
    const auto stored = same_bits<Pack<Stored, N>>(load_unit<Unit<Stored>>(from));
    Values values;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) values.at[i] = widen(stored.at[i]);
    return values;
  }

  template <class Stored>
  static AMPENGINE_INLINE void store(Stored* to, const Values& values) {
    Pack<Stored, N> stored;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) narrow(values.at[i], stored.at[i]);
    store_unit(to, same_bits<Unit<Stored>>(stored));
  }

  template <class Stored>
  static AMPENGINE_INLINE Values refine(Values coarse, const Values& fine) {
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i)
      coarse.at[i] = ScalarLanes<T>::template refine<Stored>(coarse.at[i], fine.at[i]);
    return coarse;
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
  template <class Stored>
  using Unit = std::conditional_t<N * sizeof(Stored) == sizeof(Word), Word, HalfWord>;
#ifdef __CUDA_ARCH__
  template <class U>
  using Builtin = std::conditional_t<sizeof(U) == sizeof(uint4), uint4, uint2>;
#endif

  // The intrinsics keep the access whole and in global memory: the compiler cannot tell where a
  // pointer read from a table points. Each element is used once, so L1 is bypassed.
  template <class U>
  static AMPENGINE_INLINE U load_unit(const void* from) {
#ifdef __CUDA_ARCH__
    return same_bits<U>(__ldcg(static_cast<const Builtin<U>*>(from)));
#else
    return *static_cast<const U*>(from);
#endif
  }
  template <class U>
  static AMPENGINE_INLINE void store_unit(void* to, U unit) {
#ifdef __CUDA_ARCH__
    __stcg(static_cast<Builtin<U>*>(to), same_bits<Builtin<U>>(unit));
#else
    *static_cast<U*>(to) = unit;
#endif
  }
};

}  // namespace ampengine::kernels::cuda
