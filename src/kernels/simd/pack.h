#pragma once

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels {

/// A few scalars or SIMD vectors in registers, with element-wise arithmetic.
template <class T, int N>
struct Pack {
  T at[N];
};

#define AMPENGINE_PACK_OPERATOR(op)                                                          \
  template <class T, int N>                                                                  \
  AMPENGINE_INLINE Pack<T, N> operator op(const Pack<T, N>& left, const Pack<T, N>& right) { \
    Pack<T, N> result;                                                                       \
    AMPENGINE_UNROLL                                                                         \
    for (int i = 0; i < N; ++i) result.at[i] = left.at[i] op right.at[i];                    \
    return result;                                                                           \
  }                                                                                          \
  template <class T, int N, class Scalar>                                                    \
  AMPENGINE_INLINE Pack<T, N> operator op(const Pack<T, N>& left, Scalar right) {            \
    Pack<T, N> result;                                                                       \
    AMPENGINE_UNROLL                                                                         \
    for (int i = 0; i < N; ++i) result.at[i] = left.at[i] op right;                          \
    return result;                                                                           \
  }
AMPENGINE_PACK_OPERATOR(+)
AMPENGINE_PACK_OPERATOR(-)
AMPENGINE_PACK_OPERATOR(*)
AMPENGINE_PACK_OPERATOR(/)
AMPENGINE_PACK_OPERATOR(&)
AMPENGINE_PACK_OPERATOR(<<)
AMPENGINE_PACK_OPERATOR(>>)
#undef AMPENGINE_PACK_OPERATOR

/// The arithmetic of `N` `Inner` lanes side by side. A back end adds the loads and stores.
template <class Inner, int N>
struct PackMaths {
  using Floats = Pack<typename Inner::Floats, N>;
  using Words = Pack<typename Inner::Words, N>;
  static constexpr int kWidth = N * Inner::kWidth;

// Defines a function whose result's part i is `part`.
// NOLINTBEGIN(bugprone-macro-parentheses): a signature cannot have them
#define AMPENGINE_BY_PARTS(Result, signature, part)  \
  static AMPENGINE_INLINE Result signature {         \
    Result result;                                   \
    AMPENGINE_UNROLL                                 \
    for (int i = 0; i < N; ++i) result.at[i] = part; \
    return result;                                   \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  // clang-format off
  template <class Stored>
  AMPENGINE_BY_PARTS(Floats, refine(const Floats& coarse, const Floats& fine),
                     Inner::template refine<Stored>(coarse.at[i], fine.at[i]))
  AMPENGINE_BY_PARTS(Floats, root(const Floats& x), Inner::root(x.at[i]))
  AMPENGINE_BY_PARTS(Floats, sign(const Floats& x), Inner::sign(x.at[i]))
  AMPENGINE_BY_PARTS(Words, lane_numbers(),
                     Inner::lane_numbers() + static_cast<std::uint32_t>(i * Inner::kWidth))
  AMPENGINE_BY_PARTS(Words, bits(const Floats& x), Inner::bits(x.at[i]))
  AMPENGINE_BY_PARTS(Floats, from_bits(const Words& x), Inner::from_bits(x.at[i]))
  AMPENGINE_BY_PARTS(Floats, to_floats(const Words& x), Inner::to_floats(x.at[i]))
  AMPENGINE_BY_PARTS(Words, to_whole(const Floats& x), Inner::to_whole(x.at[i]))
  AMPENGINE_BY_PARTS(Floats, magnitude(const Floats& x), Inner::magnitude(x.at[i]))
  AMPENGINE_BY_PARTS(Floats, at_most(const Floats& x, float top), Inner::at_most(x.at[i], top))
  AMPENGINE_BY_PARTS(Floats, at_least(const Floats& x, float low), Inner::at_least(x.at[i], low))
  AMPENGINE_BY_PARTS(Floats, unless_nan(const Floats& x, const Floats& otherwise),
                     Inner::unless_nan(x.at[i], otherwise.at[i]))
  // clang-format on
#undef AMPENGINE_BY_PARTS
};

}  // namespace ampengine::kernels
