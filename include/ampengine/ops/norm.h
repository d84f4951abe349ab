// Norms over the last dimension, with kernels for the CPU and CUDA. The statistics and the
// parameters' gradients are summed in fp32. Under autocast the result is 16-bit, ready for a
// matmul, and else it has the input's type. `weight` and `bias` are [width], and may be undefined.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace ampengine {

at::Tensor layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {},
                      double eps = 1e-5);
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps = 1e-6);

/// `residual + branch` in the type of `residual`, and the norm of that sum, from one kernel.
std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& residual,
                                                  const at::Tensor& branch,
                                                  const at::Tensor& weight,
                                                  const at::Tensor& bias = {}, double eps = 1e-5);
std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& residual,
                                                const at::Tensor& branch, const at::Tensor& weight,
                                                double eps = 1e-6);

}  // namespace ampengine
