// Questions about a tensor's values that several layers ask.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// `tensor` with each dimension that is expanded in `model` taken once.
inline at::Tensor without_expansion(at::Tensor tensor, const at::Tensor& model) {
  for (std::int64_t dim = 0; dim < model.dim(); ++dim) {
    if (model.stride(dim) == 0 && model.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

/// Whether every finite value is still finite as `type`. Waits for the GPU.
inline bool stays_finite(const at::Tensor& values, c10::ScalarType type) {
  return !values.to(type).isinf().logical_and_(values.isfinite()).any().item<bool>();
}

}  // namespace ampengine::detail
