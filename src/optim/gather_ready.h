// The quick way to gather a step's tensors, for the parameters that are as the last step left them.
#pragma once

#include "optim/gather_for_update.h"

namespace ampengine::detail {

/// Call after the slow way. It remembers the parameter's row if no tensor had to be copied.
void cache_row(Param& param, const ParamTensors& tensors);

/// Sets `ready` in `to[i]` if the group's i-th parameter can go on with its cached row, and tells
/// autograd of the coming write. It allocates nothing, so it can use all threads.
void gather_ready(const ParamStore& store, const FusedGroup& group, std::span<ParamTensors> to);

}  // namespace ampengine::detail
