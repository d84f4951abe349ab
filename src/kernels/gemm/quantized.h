// A matrix in 8 or 4 bits. docs/low-precision.md describes the layout, which users store.
#pragma once

#include <cstdint>

#include "kernels/gemm/source.h"

namespace ampengine::kernels::cpu {

/// How many values of a row share a scale.
inline constexpr int kQuantizedGroup = 32;
inline constexpr int kScaleBytes = 2;
constexpr int bytes_in_group(int bits) { return kScaleBytes + kQuantizedGroup * bits / 8; }

/// What a 4-bit code, less 8, is worth in scales. The levels lie closer near 0, where most weights
/// are.
AMPENGINE_INLINE auto level_of(const auto& centred) { return (centred * centred + 160) * centred; }

struct QuantizedMatrix {
  std::uint8_t* data;
  int bits;
  std::int64_t groups;  ///< In a row.
};

/// Sets one group of the matrix from its 32 values. The result is the same on every processor.
/// Returns false, with nothing written, at a value that is not finite and below 2^127.
[[nodiscard]] bool quantize_group(const float* values, int bits, std::uint8_t* to);

/// The matrix, or its transpose, as an operand. Blocks are decoded to `dtype` as they are read.
class QuantizedSource final : public OperandSource {
 public:
  QuantizedSource(const QuantizedMatrix& matrix, bool is_transposed, Dtype dtype)
      : matrix_(matrix), is_transposed_(is_transposed), dtype_(dtype) {}

  Matrix read(const InstructionSet& set, const Block& block, float* scratch) const override;
  [[nodiscard]] bool runs_along_k() const override { return !is_transposed_; }

 private:
  QuantizedMatrix matrix_;
  bool is_transposed_;
  Dtype dtype_;
};

}  // namespace ampengine::kernels::cpu
