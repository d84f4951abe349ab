#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// As `torch::dropout`. On the CPU it draws on all threads and stores no mask; `torch::manual_seed`
/// fixes its masks, but they are not LibTorch's. Other devices, and fp64, get LibTorch's.
at::Tensor dropout(const at::Tensor& x, double p, bool training);

}  // namespace ampengine
