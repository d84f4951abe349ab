#pragma once

#include <cstdint>
#include <vector>

#include "kernels/gemm/format.h"
#include "kernels/gemm/quantized.h"
#include "kernels/layers/attention.h"
#include "kernels/layers/dropout_mask.h"
#include "kernels/layers/images.h"
#include "kernels/layers/recurrent.h"
#include "kernels/rows/all.h"
#include "kernels/tables.h"

namespace ampengine::kernels::cpu {

/// Contiguous values of fp32, fp16 or bf16.
struct Array {
  void* data;
  Dtype dtype;
};

enum class GeluForm : std::uint8_t { kExact, kTanh };

/// The kernels of one instruction set. Each runs on the calling thread.
struct InstructionSet {
  const char* name;
  /// Runs one of the optimizer's passes over the chunks from `begin` up to `end`.
  void (*run_pass)(int pass, const PassInputs& in, std::int64_t begin, std::int64_t end);

  /// The matmul's operand formats. Those for which the set lacks instructions are null.
  const GemmFormat* fp32;
  const GemmFormat* bf16;
  const GemmFormat* int16_for_bf16;
  const GemmFormat* int16_for_fp16;
  const GemmFormat* int8_for_bf16;
  const GemmFormat* int8_for_fp16;
  /// See simd_thin.h, simd_epilogue.h and simd_dequantize.h in gemm/.
  void (*multiply_thin)(const float* a, const Matrix& b, Dtype dtype, int kc, const TileSums& sums);
  void (*run_epilogue)(const Epilogue& epilogue, const TileSums& sums, const SquaredNorms& norms);
  void (*dequantize)(const QuantizedMatrix& from, const Block& block, Array to);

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
  /// Copies between any types and strides.
  void (*copy_matrix)(const Matrix& from, const Matrix& to, int rows, int columns);
  /// Copies `count` runs of `length` 16-bit values, from these offsets to places `pitch` apart.
  void (*gather_runs)(const BF16* from, const std::int64_t* offsets, int count, int length,
                      BF16* to, std::int64_t pitch);
  /// Whether `cast` would write the bits that are there.
  bool (*is_cast_of)(const float* wide, Array cast, std::int64_t size);
  /// Adds `count` rows, `stride` elements apart, to `width` sums.
  void (*add_rows)(Array rows, std::int64_t count, std::int64_t stride, float* sums,
                   std::int64_t width);

  /// See simd_depthwise.h, simd_pooling.h, simd_channels.h and simd_gates.h in layers/.
  void (*depthwise)(const Windows& windows, const float* filters, const float* bias, void* out);
  void (*depthwise_filter_gradient)(const Windows& windows, const void* grad, float* sums);
  void (*max_pool)(const PoolPlane& plane);
  void (*channel_sums)(const ChannelBlock& block, double* of_g, double* of_gd);
  void (*channel_apply)(const ChannelBlock& block, const ChannelFactors& factors, void* out);
  void (*gates)(const RecurrentArrays& arrays, const GateStep& step);
  void (*gates_backward)(const RecurrentArrays& gradients, const GateStep& step);

  void (*tanh)(Dtype dtype, void* x, void* y, std::int64_t size);
  void (*gelu)(GeluForm form, Dtype dtype, void* x, void* y, std::int64_t size);
  void (*gelu_backward)(GeluForm form, Dtype dtype, void* x, void* grad_y, void* grad_x,
                        std::int64_t size);
  void (*dropout)(Dtype dtype, void* x, void* y, std::int64_t size, DropoutMask mask);
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvxVnni;
extern const InstructionSet kAvx512;
extern const InstructionSet kAvx512Vnni;
extern const InstructionSet kAvx512Bf16;
#endif

/// Those that this processor can run, fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace ampengine::kernels::cpu
