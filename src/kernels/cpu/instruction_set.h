#pragma once

#include <cstdint>
#include <vector>

#include "kernels/layers/attention.h"
#include "kernels/layers/dropout_mask.h"
#include "kernels/layers/matmul.h"
#include "kernels/rows/all.h"
#include "kernels/tables.h"

namespace ampengine::kernels::cpu {

/// Contiguous values of fp32, fp16 or bf16.
struct Array {
  void* data;
  Dtype dtype;
};

/// The kernels of one instruction set. Each runs on the calling thread.
struct InstructionSet {
  const char* name;
  /// Whether bf16 operands are multiplied as they are, at twice fp32's rate, and not widened.
  bool has_bf16_unit;
  /// Runs one of the optimizer's passes over the chunks from `begin` up to `end`.
  void (*run_pass)(int pass, const PassInputs& in, std::int64_t begin, std::int64_t end);

  /// The matmul works fastest on multiples of these.
  int block_rows;
  int block_columns;
  void (*multiply_tile)(const GemmProblem& gemm, const Tile& tile, TileScratch& scratch);

  /// One head, counted over the batches too; forward for its queries from `begin` up to `end`.
  /// Backward takes a head of the keys, with all the query heads that share it.
  void (*attend_head)(const Attention& attention, std::int64_t head, std::int64_t begin,
                      std::int64_t end, const Heads& out, const AttentionScratch& scratch);
  void (*attend_head_backward)(const Attention& attention, std::int64_t head, const Heads& grad_out,
                               const AttentionGradients& gradients,
                               const AttentionScratch& scratch);

  /// The items from `begin` up to `end`.
  void (*run_rows)(const AnyRowKernel& any, std::int64_t begin, std::int64_t end);

  void (*cast)(Array from, Array to, std::int64_t size);
  /// Whether `cast` would write the bits that are there.
  bool (*is_cast_of)(const float* wide, Array cast, std::int64_t size);
  /// Adds `count` rows, `stride` elements apart, to `width` sums.
  void (*add_rows)(Array rows, std::int64_t count, std::int64_t stride, float* sums,
                   std::int64_t width);

  /// GELU's tanh form.
  void (*gelu)(Dtype dtype, void* x, void* y, std::int64_t size);
  void (*gelu_backward)(Dtype dtype, void* x, void* grad_y, void* grad_x, std::int64_t size);
  void (*dropout)(Dtype dtype, void* x, void* y, std::int64_t size, DropoutMask mask);
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
extern const InstructionSet kAvx512Bf16;
#endif

/// Those that this processor can run, fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace ampengine::kernels::cpu
