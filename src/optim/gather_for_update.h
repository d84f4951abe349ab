// Collects what a fused update needs of each parameter. It creates the state where that is missing.
#pragma once

#include "optim/param_tensors.h"

namespace ampengine::detail {

class Masters;

/// For all parameters that have a gradient or, if `sharded`, whose shards have. `masters` may be
/// null.
StepTensors gather_for_update(torch::optim::Optimizer& optimizer, Masters* masters,
                              const char* call, bool sharded = false);

/// For one parameter that has a gradient. `member` is no joined optimizer, and `options` are
/// checked.
StepTensors gather_one_for_update(torch::optim::Optimizer& member, const FusedOptions& options,
                                  const at::Tensor& parameter, std::size_t index, Masters* masters,
                                  const char* call);

/// Throws if two parameters share memory, which an update would write twice.
void require_separate(const std::vector<at::Tensor>& parameters, const char* call);

}  // namespace ampengine::detail
