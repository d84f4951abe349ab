// The passes in ATen operators, for a device that has no kernels of ours. They wait for it.
#pragma once

#include "optim/param_tensors.h"

namespace ampengine::detail {

/// A p-norm that overflows only if the result does.
double norm_of(const at::Tensor& tensor, double p);

kernels::Sums scan_with_aten(const ParamTensors& param);
void multiply_with_aten(const ParamTensors& param, double factor);
/// Runs the passes of the parameter's rule, with whole tensors as their elements.
void update_with_aten(const ParamTensors& param, const kernels::StepDecision& decision);

}  // namespace ampengine::detail
