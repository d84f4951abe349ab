#pragma once

#include "kernels/gemm/pair_layout.h"
#include "kernels/gemm/register_tile.h"

namespace ampengine::kernels::cpu {

/// Two bf16 values in each word, for a processor whose bf16 unit multiplies such pairs and adds
/// them to fp32 sums (`vdpbf16ps`). `Fp32Format` describes the functions.
template <class Isa>
struct Bf16Format : PairLayout<Isa> {
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  static AMPENGINE_INLINE void store_along_k(float* row, int k, Floats values) {
    Isa::store_bf16(row + k / 2, values);
  }
  static AMPENGINE_INLINE Floats join(const Floats (&values)[2]) {
    return Lanes::from_bits(Isa::bf16_pairs(values[0], values[1]));
  }
  static AMPENGINE_INLINE void multiply_add(Floats (&sums)[2], Floats a, Floats left,
                                            Floats right) {
    sums[0] = Isa::dot_bf16(sums[0], Lanes::bits(a), Lanes::bits(left));
    sums[1] = Isa::dot_bf16(sums[1], Lanes::bits(a), Lanes::bits(right));
  }
};

template <class Isa>
inline constexpr GemmFormat kBf16Format = FormatWithoutScales<Bf16Format<Isa>>::describe("bf16");

}  // namespace ampengine::kernels::cpu
