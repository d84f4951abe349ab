#pragma once

#include <cstdint>

#include "kernels/gemm/matrix.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

/// Packs two 16-bit values, neighbours along K, into each word. An odd K is padded with a zero.
/// Only bits are moved, so fp16 passes as bf16. `Fp32Format` describes the functions.
template <class InstructionTypes>
struct PairLayout {
  using Isa = InstructionTypes;
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kPerWord = 2;

  static AMPENGINE_INLINE void with_operand(const Matrix& operand, const auto& use) {
    use(static_cast<BF16*>(operand.data));
  }

  static AMPENGINE_INLINE Floats load_along_k(const BF16* from) {
    Floats words;
    memcpy(&words, from, sizeof(words));
    return words;
  }
  static AMPENGINE_INLINE Floats load_across_rows(const BF16* from, std::int64_t k_stride,
                                                  int k_left) {
    const typename Isa::Words first = Isa::load_halfwords(from);
    return Lanes::from_bits(k_left > 1 ? first | (Isa::load_halfwords(from + k_stride) << 16U)
                                       : first);
  }
  static AMPENGINE_INLINE float load_word(const BF16* from, std::int64_t k_stride, int k_left) {
    const std::uint32_t second = k_left > 1 ? from[k_stride].bits : 0;
    return same_bits<float>(from->bits | (second << 16U));
  }
};

/// A vector of such words, as the fp32 values of their two halves.
template <class Isa, class Stored>
struct WidePair {
  /// `flips` are bits to invert first.
  AMPENGINE_INLINE explicit WidePair(const float* from, std::uint32_t flips = 0) {
    using Lanes = SimdLanes<Isa>;
    const typename Isa::Words words = Lanes::bits(Lanes::load(from)) ^ flips;
    if constexpr (std::is_same_v<Stored, BF16>) {
      first = Lanes::from_bits(words << 16U);
      second = Lanes::from_bits(words & 0xffff0000U);
    } else {
      first = Isa::widen_f16(words & 0xffffU);
      second = Isa::widen_f16(words >> 16U);
    }
  }

  typename Isa::Floats first, second;
};

}  // namespace ampengine::kernels::cpu
