#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/dropout_mask.h"
#include "kernels/cpu/matmul.h"
#include "kernels/passes.h"

namespace ampengine::kernels::cpu {

/// A multiple of every instruction set's vector width.
inline constexpr std::int64_t kRowMultiple = 16;

/// The kernels of one instruction set. Each runs on the calling thread.
struct InstructionSet {
  const char* name;
  /// Runs a pass over the chunks from `begin` up to `end`.
  void (*run_pass)(Pass pass, const Batch& batch, const Verdict* verdict, std::int64_t begin,
                   std::int64_t end);

  /// The size of the matrix product's register block.
  int block_rows;
  int block_columns;
  void (*multiply_tile)(const Product& product, const Tile& tile, TileScratch& scratch);

  /// GELU's tanh form.
  void (*gelu)(Dtype dtype, void* x, void* y, std::int64_t size);
  void (*gelu_backward)(Dtype dtype, void* x, void* grad_y, void* grad_x, std::int64_t size);
  void (*dropout)(Dtype dtype, void* x, void* y, std::int64_t size, const DropoutMask& mask);
  /// In place, on a multiple of `kRowMultiple` scores.
  void (*softmax_dropout)(float* row, std::int64_t size, const DropoutMask& mask);
  /// The same, and turns the gradients of the results into those of the scores.
  void (*softmax_dropout_backward)(float* row, float* grads, std::int64_t size,
                                   const DropoutMask& mask);
  /// Returns one row's loss. Unless `gradient_scale` is 0, it replaces the logits by that multiple
  /// of the loss's gradient.
  float (*cross_entropy)(Dtype dtype, void* logits, std::int64_t size, std::int64_t target,
                         float gradient_scale);
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

/// Those that this processor can run, fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace ampengine::kernels::cpu
