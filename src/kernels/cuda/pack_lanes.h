#pragma once

#include "kernels/simd/pack.h"
#include "kernels/simd/scalar_lanes.h"

namespace ampengine::kernels::cuda {

/// The unit of one access. On the host its alignment lets UBSan see a misaligned one.
template <int Bytes>
struct __attribute__((aligned(Bytes), may_alias)) Unit {
  std::uint32_t parts[Bytes / 4];
};
inline constexpr int kWidestAccess = 16;

/// Lanes that move `N` elements in as few accesses as can be, to which the address must be aligned.
/// Unless `Cached`, each element is taken to be used once, and bypasses the level 1 cache.
template <class T, int N, bool Cached = false>
class PackLanes : public PackMaths<ScalarLanes<T>, N> {
 public:
  using Floats = Pack<T, N>;
  using Words = Pack<std::uint32_t, N>;
  using Scalar = ScalarLanes<T>;

  template <class Stored>
  static AMPENGINE_INLINE Floats load(const Stored* from) {
    const auto stored = load_pack(from);
    Floats values;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) values.at[i] = widen(stored.at[i]);
    return values;
  }

  template <class Stored>
  static AMPENGINE_INLINE void store(Stored* to, const Floats& values) {
    Pack<Stored, N> stored;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) Scalar::store(&stored.at[i], values.at[i]);
    store_pack(to, stored);
  }

  template <class Byte>
  static AMPENGINE_INLINE Words load_bytes(const Byte* from) {
    const auto stored = load_pack(from);
    Words words;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) words.at[i] = Scalar::load_bytes(&stored.at[i]);
    return words;
  }

  template <unsigned Which, class Byte>
  static AMPENGINE_INLINE void store_byte(Byte* to, const Words& words) {
    Pack<Byte, N> stored;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) Scalar::template store_byte<Which>(&stored.at[i], words.at[i]);
    store_pack(to, stored);
  }

  static AMPENGINE_INLINE void store_top_half(BF16* to, const Words& words) {
    Pack<BF16, N> stored;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) Scalar::store_top_half(&stored.at[i], words.at[i]);
    store_pack(to, stored);
  }

  AMPENGINE_INLINE void add_squares(const Floats& values) {
    AMPENGINE_UNROLL
    for (const T value : values.at) scalar.add_squares(value);
  }
  AMPENGINE_INLINE void add_direction_squares(const Floats& values) {
    AMPENGINE_UNROLL
    for (const T value : values.at) scalar.add_direction_squares(value);
  }
  AMPENGINE_INLINE void add_peak(const Floats& values) {
    AMPENGINE_UNROLL
    for (const T value : values.at) scalar.add_peak(value);
  }

  /// Holds the sums, and serves for the elements that do not fill a pack.
  Scalar scalar;

 private:
  template <class Stored>
  struct Access {
    static constexpr int kAll = N * sizeof(Stored);
    static constexpr int kBytes = kAll < kWidestAccess ? kAll : kWidestAccess;
    static constexpr int kCount = kAll / kBytes;
    using Units = Pack<Unit<kBytes>, kCount>;
  };
#ifdef __CUDA_ARCH__
  template <class U>
  using Builtin =
      std::conditional_t<sizeof(U) == sizeof(uint4), uint4,
                         std::conditional_t<sizeof(U) == sizeof(uint2), uint2, unsigned>>;
#endif

  template <class Stored>
  static AMPENGINE_INLINE Pack<Stored, N> load_pack(const Stored* from) {
    using A = Access<Stored>;
    typename A::Units units;
    AMPENGINE_UNROLL
    for (int i = 0; i < A::kCount; ++i)
      units.at[i] = load_unit<Unit<A::kBytes>>(from + i * (N / A::kCount));
    return same_bits<Pack<Stored, N>>(units);
  }
  template <class Stored>
  static AMPENGINE_INLINE void store_pack(Stored* to, const Pack<Stored, N>& stored) {
    using A = Access<Stored>;
    const auto units = same_bits<typename A::Units>(stored);
    AMPENGINE_UNROLL
    for (int i = 0; i < A::kCount; ++i) store_unit(to + i * (N / A::kCount), units.at[i]);
  }

  // The intrinsics keep the access whole and in global memory: the compiler cannot tell where a
  // pointer read from a table points.
  template <class U>
  static AMPENGINE_INLINE U load_unit(const void* from) {
#ifdef __CUDA_ARCH__
    const auto* unit = static_cast<const Builtin<U>*>(from);
    return same_bits<U>(Cached ? *unit : __ldcg(unit));
#else
    return *static_cast<const U*>(from);
#endif
  }
  template <class U>
  static AMPENGINE_INLINE void store_unit(void* to, U unit) {
#ifdef __CUDA_ARCH__
    if constexpr (Cached) {
      *static_cast<Builtin<U>*>(to) = same_bits<Builtin<U>>(unit);
    } else {
      __stcg(static_cast<Builtin<U>*>(to), same_bits<Builtin<U>>(unit));
    }
#else
    *static_cast<U*>(to) = unit;
#endif
  }
};

}  // namespace ampengine::kernels::cuda
