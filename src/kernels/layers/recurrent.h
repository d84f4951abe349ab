// One direction of one layer of an LSTM or a GRU, through all its time steps. The input's share of
// the gates is one large product, which the caller has made.
//
// Arrays are those of a packed sequence: the rows of the first time step, then those of the second,
// and so on. H is the width of the state, and G the number of gates.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/threads.h"
#include "kernels/gemm/matrix.h"

namespace ampengine::kernels::cpu {

struct InstructionSet;

/// The value is G. The gates are in PyTorch's order: (input, forget, cell, output) for an LSTM, and
/// (reset, update, new) for a GRU.
enum class Cell : std::uint8_t { kGru = 3, kLstm = 4 };

/// Forward keeps this many fp32 values of each unit for backward.
inline constexpr std::int64_t kSavedPerUnit = 5;

/// The arrays of forward or, where a comment says so, their gradients in backward.
struct RecurrentArrays {
  Cell cell;
  Dtype dtype;  ///< Of the products' operands: fp16 or bf16.
  std::int64_t width;
  float* hidden;      ///< (batch, H), or its gradient. It goes from the first step's to the last's.
  float* memory;      ///< An LSTM's cell state, likewise.
  float* output;      ///< (rows, H), or its gradient, which may be null.
  void* input_gates;  ///< (rows, G H) in `dtype`, or their gradient.
  float* saved;       ///< (rows, `kSavedPerUnit` H). In forward it may be null.
  const float* bias = nullptr;  ///< (G H), in forward: that of the state's share of the gates.
  /// In `dtype`: what the weight multiplies. Forward writes each step's incoming state, (rows, H).
  /// Backward writes the gradient of the state's share of the gates, (rows, G H). For an LSTM that
  /// is `input_gates` itself.
  void* operand = nullptr;
};

/// The rows of one time step.
struct StepRows {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// Some units of one time step, for the kernel of the gates.
struct GateStep {
  StepRows rows;
  StepRows following;  ///< Those of the step that comes next in forward. There may be none.
  Matrix sums;  ///< The weight's product: in forward for `rows`, in backward for `following`.
  std::int64_t first_unit;
  std::int64_t units;
};

struct Sequence {
  std::span<const std::int64_t>
      batch_sizes;  ///< Of each time step. They never grow, and none is 0.
  bool reverse;
};

/// `weight` is (G H, H), of any type.
void run_recurrence(const InstructionSet& set, const Threads& threads, const Sequence& sequence,
                    const Matrix& weight, const RecurrentArrays& arrays);
void run_recurrence_backward(const InstructionSet& set, const Threads& threads,
                             const Sequence& sequence, const Matrix& weight,
                             const RecurrentArrays& gradients);

}  // namespace ampengine::kernels::cpu
