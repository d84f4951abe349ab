#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine {

/// `silu(gate) * up`, for two tensors of one shape, from one kernel on the CPU and CUDA. It keeps
/// only its inputs for backward. Two halves of one tensor are not copied.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

}  // namespace ampengine
