#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

#include "optim/fused_state.h"

namespace ampengine::detail {

/// A p-norm from ATen operators alone. Dividing by the largest value first keeps the powers in
/// range, also on devices that lack fp64.
inline double norm_of(const at::Tensor& tensor, double p) {
  if (tensor.numel() == 0) return 0;
  const bool has_fp64 = tensor.is_cpu() || tensor.is_cuda();
  const at::Tensor sizes =
      tensor.abs().to(has_fp64 ? at::kDouble : moment_type(tensor.scalar_type()));
  const at::Tensor top = sizes.max();
  const auto peak = top.item<double>();
  if (std::isinf(p) || peak == 0 || !std::isfinite(peak)) return peak;
  return peak * std::pow(sizes.div_(top).pow_(p).sum().item<double>(), 1 / p);
}

}  // namespace ampengine::detail
