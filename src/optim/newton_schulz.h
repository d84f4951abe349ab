// The part of Muon that is not element-wise.
#pragma once

#include <vector>

#include "optim/param_tensors.h"

namespace ampengine::detail {

/// Replaces the direction in the scratch array of each of Muon's parameters among these, all on one
/// device, by its Newton-Schulz iterate. It does not wait for a GPU.
void orthogonalise(const std::vector<const ParamTensors*>& params);

}  // namespace ampengine::detail
