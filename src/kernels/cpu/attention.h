// Causal attention with dropout, a block of queries at a time, so that the scores stay in cache
// and the masked half is mostly not computed. Backward needs only the queries, keys and values.
#pragma once

#include <cstdint>

#include "kernels/cpu/instruction_set.h"

namespace ampengine::kernels::cpu {

/// A [batch, head, time, width] array. `Matrix::batch_stride` steps over batches.
struct Heads {
  Matrix matrix = {};
  std::int64_t head_stride = 0;
};

struct Attention {
  Heads query, key, value;
  std::int64_t batches, heads, time, width;  ///< None is 0.
  double dropout;
  std::uint64_t seed;
};

/// Outputs have a width stride of 1.
struct AttentionGradients {
  Heads query, key, value;
};

void attend(const InstructionSet& set, const Threads& threads, const Attention& attention,
            const Heads& out);
void attend_backward(const InstructionSet& set, const Threads& threads, const Attention& attention,
                     const Heads& grad_out, const AttentionGradients& gradients);

}  // namespace ampengine::kernels::cpu
