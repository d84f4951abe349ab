#pragma once

#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/simd_activations.h"
#include "kernels/cpu/simd_matmul.h"
#include "kernels/cpu/simd_passes.h"

namespace ampengine::kernels::cpu {

/// `Isa` must be local to its file, so that what is instantiated for it is local too.
template <class Isa>
constexpr InstructionSet make_instruction_set(const char* name) noexcept {
  return {.name = name,
          .run_pass = run_pass<Isa>,
          .block_rows = TileProduct<Isa>::kRows,
          .block_columns = TileProduct<Isa>::kColumns,
          .multiply_tile = TileProduct<Isa>::run,
          .gelu = Activations<Isa>::gelu,
          .gelu_backward = Activations<Isa>::gelu_backward,
          .dropout = Activations<Isa>::dropout,
          .softmax_dropout = Activations<Isa>::softmax_dropout,
          .softmax_dropout_backward = Activations<Isa>::softmax_dropout_backward,
          .cross_entropy = Activations<Isa>::cross_entropy};
}

}  // namespace ampengine::kernels::cpu
