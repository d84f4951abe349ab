// The parts of an update that are ATen operators.
#pragma once

#include <vector>

#include "optim/param_table.h"

namespace ampengine::detail {

/// A p-norm that overflows only if the result does.
double norm_of(const at::Tensor& tensor, double p);

// The fallback for a device that has no kernels of ours. These synchronise with it.
kernels::Sums scan_with_aten(const ParamTensors& param);
void multiply_with_aten(const ParamTensors& param, double factor);
/// Runs the passes of the parameter's rule, with whole tensors as their elements. `shards` is as
/// in `ParamTable::update`.
void update_with_aten(const ParamTensors& param, const kernels::ParamRow& row,
                      const kernels::StepDecision& decision, distributed::Group* shards);

/// Replaces the direction in the scratch array of each of Muon's parameters among these, all on one
/// device, by its Newton-Schulz iterate. It does not wait for a GPU.
void orthogonalise(const std::vector<const ParamTensors*>& params);

}  // namespace ampengine::detail
