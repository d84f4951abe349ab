#pragma once

#include <cstdint>

#include "kernels/gemm/register_tile.h"

namespace ampengine::kernels::cpu {

/// One fp32 value in each word. It takes operands of any type, on any processor.
template <class InstructionTypes>
struct Fp32Format {
  using Isa = InstructionTypes;
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kPerWord = 1;

  /// Calls `use(pointer)` with the operand's address, as the type that is stored there.
  static AMPENGINE_INLINE void with_operand(const Matrix& operand, const auto& use) {
    with_type(operand.data, operand.dtype, use);
  }

  /// A vector of words of one row, whose values follow each other in memory.
  static AMPENGINE_INLINE Floats load_along_k(const auto* from) { return Lanes::load(from); }
  /// One word of each of several rows that lie side by side. `k_left` is at least 1.
  static AMPENGINE_INLINE Floats load_across_rows(const auto* from, std::int64_t /*k_stride*/,
                                                  int /*k_left*/) {
    return Lanes::load(from);
  }
  static AMPENGINE_INLINE float load_word(const auto* from, std::int64_t /*k_stride*/,
                                          int /*k_left*/) {
    return widen(*from);
  }

  /// Stores a vector of values into a packed row, from its value number `k` on.
  static AMPENGINE_INLINE void store_along_k(float* row, int k, Floats values) {
    Lanes::store(row + k, values);
  }
  /// One word for each lane, from its values at `kPerWord` neighbouring places along K.
  static AMPENGINE_INLINE Floats join(const Floats (&values)[kPerWord]) { return values[0]; }

  /// For one row of the register tile. `a` has that row's word in every lane.
  static AMPENGINE_INLINE void multiply_add(Floats (&sums)[2], Floats a, Floats left,
                                            Floats right) {
    sums[0] += a * left;
    sums[1] += a * right;
  }
};

template <class Isa>
inline constexpr GemmFormat kFp32Format = FormatWithoutScales<Fp32Format<Isa>>::describe("fp32");

}  // namespace ampengine::kernels::cpu
