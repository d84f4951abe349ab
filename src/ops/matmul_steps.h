// The matmuls of a linear layer's forward and backward on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

inline at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.reshape({-1, tensor.size(-1)});
}

/// out = alpha a b + addend, for a dense matrix `out` of any type and order. The addend may be
/// undefined, or `out` itself.
void multiply_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b,
                   const at::Tensor& addend, double alpha = 1);

/// What the running autograd node must return for its `input`, a matrix whose gradient is `a b`.
/// With `by_columns`, the matrix is laid out as the transpose of a contiguous one.
at::Tensor matrix_gradient(std::size_t input, const at::Tensor& a, const at::Tensor& b,
                           bool by_columns);

/// The gradient of a bias that was added to each row of the result that has the gradient `grad`.
at::Tensor bias_gradient(const at::Tensor& grad);

}  // namespace ampengine::detail
