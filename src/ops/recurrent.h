// LSTMs and GRUs under 16-bit autocast on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/layers/recurrent.h"

namespace ampengine::detail {

using kernels::cpu::Cell;

/// One direction of one layer, as PyTorch shapes them. Either bias may be undefined.
struct RecurrentWeights {
  at::Tensor input_weight;
  at::Tensor state_weight;
  at::Tensor input_bias;
  at::Tensor state_bias;
};

/// (batch, width). Only an LSTM has a memory, which PyTorch calls its cell state.
struct RecurrentState {
  at::Tensor hidden;
  at::Tensor memory;
};

struct RecurrentResult {
  at::Tensor output;  ///< (rows, width)
  RecurrentState last;
};

/// `input` has the rows of a packed sequence. All tensors are ordinary CPU ones whose shapes have
/// been checked. The products' operands are rounded to `dtype`; the state and the results are fp32.
RecurrentResult own_recurrent_layer(Cell cell, const at::Tensor& input,
                                    const kernels::cpu::Sequence& sequence,
                                    const RecurrentState& first, const RecurrentWeights& weights,
                                    c10::ScalarType dtype);

}  // namespace ampengine::detail
