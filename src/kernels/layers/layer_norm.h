#pragma once

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

/// Layer normalisation of contiguous rows. Input, output and their gradients have one type.
struct LayerNorm {
  Dtype dtype;
  void* input;
  const float* weight;  ///< May be null, as may the bias.
  const float* bias;
  float* statistics;  ///< Each row's mean and 1 / standard deviation, written by forward.
  std::int64_t width;
  float eps;
};

struct LayerNormGradients {
  void* output;
  void* input;    ///< Null if it is not wanted.
  float* weight;  ///< Each row's share is added to this, and to the bias's.
  float* bias;
};

}  // namespace ampengine::kernels::cpu
