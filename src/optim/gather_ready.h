// The quick way to gather a step's tensors, for the parameters that need nothing done to them.
#pragma once

#include <span>

#include "optim/masters.h"
#include "optim/param_tensors.h"

namespace ampengine::detail {

/// Fills `to[i]`, with its `ready`, for each parameter whose gradient, state and master exist and
/// are contiguous and of the right types, as is usual after the first step. It changes nothing, so
/// it can use all threads. `first` has the first parameter's index, group and options.
void gather_ready(const torch::optim::Optimizer& optimizer, std::span<const at::Tensor> parameters,
                  const Masters* masters, const ParamTensors& first, std::span<ParamTensors> to);

}  // namespace ampengine::detail
