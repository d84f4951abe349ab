#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <vector>

namespace ampengine {

/// Multiplies the gradients in place by max_norm / (total + 1e-6) where that is below 1, and
/// returns the total: their joint p-norm before clipping, for any p > 0 or infinity. Finite fp32
/// and 16-bit gradients cannot overflow the sum. A total that is not finite changes nothing. A
/// parameter listed twice counts once. With model-parallel ranks or experts, the norm is the whole
/// model's, and every rank must make the call.
double clip_grad_norm_fp32(const std::vector<at::Tensor>& parameters, double max_norm,
                           double norm_type = 2);

inline double clip_grad_norm_fp32(std::initializer_list<at::Tensor> parameters, double max_norm,
                                  double norm_type = 2) {
  return clip_grad_norm_fp32(std::vector<at::Tensor>(parameters), max_norm, norm_type);
}

inline double clip_grad_norm_fp32(const at::Tensor& parameter, double max_norm,
                                  double norm_type = 2) {
  return clip_grad_norm_fp32({parameter}, max_norm, norm_type);
}

}  // namespace ampengine
