#pragma once

#include "kernels/cpu/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/simd_team.h"
#include "kernels/gemm/bf16_format.h"
#include "kernels/gemm/fp32_format.h"
#include "kernels/gemm/int16_format.h"
#include "kernels/gemm/int8_format.h"
#include "kernels/gemm/simd_dequantize.h"
#include "kernels/gemm/simd_epilogue.h"
#include "kernels/gemm/simd_thin.h"
#include "kernels/layers/simd_activations.h"
#include "kernels/layers/simd_arrays.h"
#include "kernels/layers/simd_attention.h"
#include "kernels/layers/simd_channels.h"
#include "kernels/layers/simd_depthwise.h"
#include "kernels/layers/simd_gates.h"
#include "kernels/layers/simd_pooling.h"

namespace ampengine::kernels::cpu {

/// `Isa` must be local to its file, so that what is instantiated for it is local too.
/// `IntegerUnit` has `dot_int16` and `dot_int8`, if the set does. Sets that differ in it alone
/// share all other code.
template <class Isa, class IntegerUnit = Isa>
constexpr InstructionSet make_instruction_set(
    const char* name,
    decltype(InstructionSet::run_pass) optimizer_passes = run_pass<Isa>) noexcept {
  InstructionSet set = {.name = name,
                        .run_pass = optimizer_passes,
                        .fp32 = &kFp32Format<Isa>,
                        .bf16 = nullptr,
                        .int16_for_bf16 = nullptr,
                        .int16_for_fp16 = nullptr,
                        .int8_for_bf16 = nullptr,
                        .int8_for_fp16 = nullptr,
                        .multiply_thin = SimdThin<Isa>::multiply,
                        .run_epilogue = SimdEpilogue<Isa>::run,
                        .dequantize = SimdDequantize<Isa>::run,
                        .attend_head = attend_head<Isa>,
                        .attend_head_backward = attend_head_backward<Isa>,
                        .run_rows = run_rows<Isa>,
                        .cast = Arrays<Isa>::cast,
                        .copy_matrix = Arrays<Isa>::copy_matrix,
                        .gather_runs = Arrays<Isa>::gather_runs,
                        .is_cast_of = Arrays<Isa>::is_cast_of,
                        .add_rows = Arrays<Isa>::add_rows,
                        .depthwise = SimdDepthwise<Isa>::forward,
                        .depthwise_filter_gradient = SimdDepthwise<Isa>::filter_gradient,
                        .max_pool = SimdPooling<Isa>::max_pool,
                        .channel_sums = SimdChannels<Isa>::sums,
                        .channel_apply = SimdChannels<Isa>::apply,
                        .gates = SimdGates<Isa>::forward,
                        .gates_backward = SimdGates<Isa>::backward,
                        .tanh = Activations<Isa>::tanh,
                        .gelu = Activations<Isa>::gelu,
                        .gelu_backward = Activations<Isa>::gelu_backward,
                        .dropout = Activations<Isa>::dropout};
  if constexpr (HasBf16Unit<Isa>) set.bf16 = &kBf16Format<Isa>;
  if constexpr (HasInt16Unit<IntegerUnit>) {
    if constexpr (!HasBf16Unit<Isa>) set.int16_for_bf16 = &kInt16Format<Isa, IntegerUnit, BF16>;
    set.int16_for_fp16 = &kInt16Format<Isa, IntegerUnit, F16>;
  }
  if constexpr (HasInt8Unit<IntegerUnit>) {
    set.int8_for_bf16 = &kInt8Format<Isa, IntegerUnit, BF16>;
    set.int8_for_fp16 = &kInt8Format<Isa, IntegerUnit, F16>;
  }
  return set;
}

}  // namespace ampengine::kernels::cpu
