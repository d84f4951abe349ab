// Where the values of a matmul's operands come from. Both operands are seen as rows that run along
// K: the M rows of A, and the N columns of B.
#pragma once

#include <cstdint>

#include "kernels/gemm/matrix.h"

namespace ampengine::kernels::cpu {

struct InstructionSet;

/// `rows` rows of an operand from `row` on, and `kc` of their values from `k` on.
struct Block {
  std::int64_t batch;
  std::int64_t row;
  int rows;
  std::int64_t k;
  int kc;
};

inline constexpr int kMostBlockValues = 192 * 512;
inline constexpr int kMostBlockKc = 2048;

/// To multiply something that is no matrix in memory, such as a quantized weight, derive from this.
class OperandSource {
 public:
  /// Returns the block as a (rows, kc) matrix of any type: where it is stored, or written to
  /// `scratch`, which has room for it in fp32. Several threads may call this at once.
  virtual Matrix read(const InstructionSet& set, const Block& block, float* scratch) const = 0;
  /// Whether blocks that are long along K are the cheap ones to read, and not those of many rows.
  [[nodiscard]] virtual bool runs_along_k() const = 0;

 protected:
  ~OperandSource() = default;
};

/// A (rows, K) matrix in memory.
class StridedSource final : public OperandSource {
 public:
  explicit StridedSource(const Matrix& matrix = {}) : matrix_(matrix) {}

  Matrix read(const InstructionSet& /*set*/, const Block& block,
              float* /*scratch*/) const override {
    return matrix_.from(block.row, block.k, block.batch);
  }
  [[nodiscard]] bool runs_along_k() const override {
    return matrix_.column_stride == 1 || matrix_.row_stride != 1;
  }

 private:
  Matrix matrix_;
};

}  // namespace ampengine::kernels::cpu
