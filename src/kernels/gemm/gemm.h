// The CPU's matrix multiplication. It reads fp32, fp16 or bf16, rounds and converts cache blocks
// while it packs them, sums in fp32 and rounds the result once. docs/kernels.md has the overview.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/threads.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/format.h"
#include "kernels/gemm/source.h"

namespace ampengine::kernels::cpu {

/// The rows of a source from `first_row` on.
struct Operand {
  const OperandSource* source = nullptr;
  /// Optional, (rows, K) in the problem's type: gets the rounded values as they are read. This is
  /// how a layer keeps a 16-bit weight for backward without a pass of its own.
  Matrix cast = {};
  std::int64_t batch = 0;
  std::int64_t first_row = 0;
};

/// a b^T, where a is (M, K) and b is (N, K).
struct Term {
  Operand a = {};
  Operand b = {};
  std::int64_t k = 0;
};

/// The sum of the terms, put through the epilogue. No size is 0, but a second term's K may be.
struct GemmProblem {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t batches = 1;
  std::array<Term, 2> terms = {};
  Dtype dtype = Dtype::kF32;  ///< Operands are rounded to this type.
  Epilogue epilogue = {};

  [[nodiscard]] std::int64_t k() const { return terms[0].k + terms[1].k; }
  /// The problem of one (rows, columns) piece of one matrix of the batch.
  [[nodiscard]] GemmProblem piece(std::int64_t batch, std::int64_t row, std::int64_t rows,
                                  std::int64_t column, std::int64_t columns) const;
  /// The problem of the transposed result, in which A and B change places.
  [[nodiscard]] GemmProblem t() const;
};

/// Multiplies in `format`, which is one of those of `set`. Only the fp32 format takes the type
/// fp32. The result depends on the problem alone: not on the number of threads, nor on earlier
/// calls.
void gemm(const InstructionSet& set, const Threads& threads, const GemmFormat& format,
          const GemmProblem& given);

}  // namespace ampengine::kernels::cpu
