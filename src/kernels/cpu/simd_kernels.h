#pragma once

#include "kernels/cpu/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/simd_team.h"
#include "kernels/layers/simd_activations.h"
#include "kernels/layers/simd_arrays.h"
#include "kernels/layers/simd_attention.h"
#include "kernels/layers/simd_matmul.h"

namespace ampengine::kernels::cpu {

/// `Isa` must be local to its file, so that what is instantiated for it is local too.
template <class Isa>
constexpr InstructionSet make_instruction_set(
    const char* name,
    decltype(InstructionSet::run_pass) optimizer_passes = run_pass<Isa>) noexcept {
  return {.name = name,
          .has_bf16_unit = HasBf16Unit<Isa>,
          .run_pass = optimizer_passes,
          .block_rows = kStripRows<Isa>,
          .block_columns = 2 * SimdLanes<Isa>::kWidth,
          .multiply_tile = multiply_tile<Isa>,
          .attend_head = attend_head<Isa>,
          .attend_head_backward = attend_head_backward<Isa>,
          .run_rows = run_rows<Isa>,
          .cast = Arrays<Isa>::cast,
          .is_cast_of = Arrays<Isa>::is_cast_of,
          .add_rows = Arrays<Isa>::add_rows,
          .gelu = Activations<Isa>::gelu,
          .gelu_backward = Activations<Isa>::gelu_backward,
          .dropout = Activations<Isa>::dropout};
}

}  // namespace ampengine::kernels::cpu
