// Scaled dot-product attention with dropout, a block of queries at a time, so that the scores stay
// in cache and the masked half of causal attention is mostly not computed. Backward needs only the
// queries, keys and values.
#pragma once

#include <cstdint>

#include "kernels/cpu/threads.h"
#include "kernels/gemm/matrix.h"

namespace ampengine::kernels::cpu {

struct InstructionSet;

/// A [batch, head, time, width] array. `Matrix::batch_stride` steps over batches.
struct Heads {
  Matrix matrix = {};
  std::int64_t head_stride = 0;
  std::int64_t shared_by = 1;  ///< How many neighbouring query heads use each head.
};

/// All arrays but the mask, outputs and gradients too, have one type and a width stride of 1.
struct Attention {
  Heads query, key, value;
  Heads mask;  ///< Optional: [batch, head, query, key], added to the scores.
  std::int64_t batches, heads, queries, keys, width;  ///< None is 0, and each fits an `int`.
  bool causal;                                        ///< Query i sees the keys 0 to `past` + i.
  std::int64_t past;
  /// Optional, for causal attention whose queries are the last keys. A query then sees only keys
  /// with its own label. It is [batches, keys + `kAttentionBlock`], and a position's label is the
  /// first position of its document.
  const std::uint32_t* labels;
  float scale;
  double dropout;
  std::uint64_t seed;
};

struct AttentionGradients {
  Heads query, key, value;
};

/// A multiple of every instruction set's block of queries.
inline constexpr std::int64_t kAttentionBlock = 32;

/// One thread's working memory. Keys and width are rounded up to `kAttentionBlock`.
struct AttentionScratch {
  float* block;       ///< [width, block]: the block's queries, output or gradient, packed.
  float* scores;      ///< [keys, block]
  float* key_rows;    ///< [keys, width]
  float* by_feature;  ///< [keys, width]: the values in forward, and the keys in backward.
  // For backward only:
  float* grads;       ///< [keys, block]
  float* grad_pairs;  ///< [keys, block]
  float* value_rows;  ///< [keys, width], as are the two sums.
  float* key_sums;
  float* value_sums;
};

void attend(const InstructionSet& set, const Threads& threads, const Attention& attention,
            const Heads& out);
void attend_backward(const InstructionSet& set, const Threads& threads, const Attention& attention,
                     const Heads& grad_out, const AttentionGradients& gradients);

}  // namespace ampengine::kernels::cpu
