// The two forms in which a matrix multiplication holds its packed operands. Both fill 32-bit words,
// which are typed as floats, and both sum in fp32. "Depth" is the dimension that is summed over.
#pragma once

#include <cstdint>

#include "kernels/layers/matmul.h"
#include "kernels/simd/simd_lanes.h"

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

  /// Words from values that follow each other in depth.
  static AMPENGINE_INLINE Floats load_along(const auto* from) { return Lanes::load(from); }
  /// One word for each of several lines that lie side by side. `depth_left` is at least 1.
  static AMPENGINE_INLINE Floats load_across(const auto* from, std::int64_t /*depth_stride*/,
                                             int /*depth_left*/) {
    return Lanes::load(from);
  }
  static AMPENGINE_INLINE float load_word(const auto* from, std::int64_t /*depth_stride*/,
                                          int /*depth_left*/) {
    return widen(*from);
  }

  /// Stores values that follow each other in depth, from depth `k` of a line on.
  static AMPENGINE_INLINE void store_along(float* line, int k, Floats values) {
    Lanes::store(line + k, values);
  }
  /// One word for each lane, from the values at `kPerWord` depths.
  static AMPENGINE_INLINE Floats join(const Floats (&values)[kPerWord]) { return values[0]; }

  static AMPENGINE_INLINE Floats multiply_add(Floats sums, const float* a, Floats b) {
    return sums + b * *a;
  }
};

/// Two bf16 values in each word, neighbours in depth, for a processor whose bf16 unit multiplies
/// and adds such pairs (`vdpbf16ps`). An odd depth is filled up with a zero.
template <class InstructionTypes>
struct Bf16PairFormat {
  using Isa = InstructionTypes;
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kPerWord = 2;

  static AMPENGINE_INLINE void with_operand(const Matrix& operand, const auto& use) {
    use(static_cast<BF16*>(operand.data));
  }

  static AMPENGINE_INLINE Floats load_along(const BF16* from) {
    Floats words;
    memcpy(&words, from, sizeof(words));
    return words;
  }
  static AMPENGINE_INLINE Floats load_across(const BF16* from, std::int64_t depth_stride,
                                             int depth_left) {
    const Words first = Isa::load_halfwords(from);
    return Lanes::from_bits(
        depth_left > 1 ? first | (Isa::load_halfwords(from + depth_stride) << 16U) : first);
  }
  static AMPENGINE_INLINE float load_word(const BF16* from, std::int64_t depth_stride,
                                          int depth_left) {
    const std::uint32_t second = depth_left > 1 ? from[depth_stride].bits : 0;
    return same_bits<float>(from->bits | (second << 16U));
  }

  static AMPENGINE_INLINE void store_along(float* line, int k, Floats values) {
    Isa::store_bf16(line + k / 2, values);
  }
  static AMPENGINE_INLINE Floats join(const Floats (&values)[kPerWord]) {
    return Lanes::from_bits(Isa::bf16_pairs(values[0], values[1]));
  }

  static AMPENGINE_INLINE Floats multiply_add(Floats sums, const float* a, Floats b) {
    std::uint32_t pair = 0;
    memcpy(&pair, a, sizeof(pair));
    return Isa::dot_bf16(sums, Words{} + pair, Lanes::bits(b));
  }
};

/// Calls `use(format)` with the fastest format for operands of these two types.
template <class Isa>
AMPENGINE_INLINE void with_format(Dtype a, Dtype b, const auto& use) {
  if constexpr (HasBf16Unit<Isa>) {
    if (a == Dtype::kBF16 && b == Dtype::kBF16) return use(Bf16PairFormat<Isa>{});
  }
  return use(Fp32Format<Isa>{});
}

/// `Rows` by two vectors of sums, which stay in registers: the inner loop of every matmul.
template <class Format, int Rows>
struct RegisterBlock {
  using Lanes = typename Format::Lanes;
  using Floats = typename Format::Floats;
  static constexpr int kColumns = 2 * Lanes::kWidth;

  /// Word w of row i is `a[i * row_step + w * word_step]`. `b` has `kColumns` words for each w.
  AMPENGINE_INLINE RegisterBlock(const float* a, std::ptrdiff_t row_step, std::ptrdiff_t word_step,
                                 const float* b, int words) {
#pragma GCC unroll 4
    for (int w = 0; w < words; ++w, a += word_step, b += kColumns) {
      const Floats left = Lanes::load(b);
      const Floats right = Lanes::load(b + Lanes::kWidth);
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) {
        sums[i][0] = Format::multiply_add(sums[i][0], a + i * row_step, left);
        sums[i][1] = Format::multiply_add(sums[i][1], a + i * row_step, right);
      }
    }
  }

  /// Calls `use(row, column, sums)` for each vector.
  AMPENGINE_INLINE void each(const auto& use) {
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i) {
      use(std::ptrdiff_t{i}, 0, sums[i][0]);
      use(std::ptrdiff_t{i}, Lanes::kWidth, sums[i][1]);
    }
  }

  Floats sums[Rows][2] = {};
};

}  // namespace ampengine::kernels::cpu
