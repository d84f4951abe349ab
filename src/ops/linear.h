// The one linear layer, behind `torch::linear` under CPU autocast, `lora_linear`, `linear_gelu` and
// the head of `linear_cross_entropy`.
#pragma once

#include <ATen/core/Tensor.h>

#include "hooks/dispatch.h"
#include "runtime/gemm.h"

namespace ampengine::detail {

/// The three matmuls of y = x weight^T + bias, for `gemm`. x is (tokens, in), and y (tokens, out).
struct LinearProducts {
  MatrixRef weight;  ///< (out, in)
  c10::ScalarType dtype;
  bool int8 = false;
  /// Whether a gradient in fp16 becomes infinite past fp16's range even if it is written in fp32.
  /// The loss scale and the precision report then mean the same with every kernel and on every
  /// device.
  bool gradients_overflow = true;

  [[nodiscard]] Gemm forward(const MatrixRef& x, const MatrixRef& bias = {}) const {
    return {.a = x, .b = weight.t(), .dtype = dtype, .int8 = int8, .addend = bias};
  }
  [[nodiscard]] Gemm input_gradient(const MatrixRef& grad_y) const {
    return {
        .a = grad_y, .b = weight, .dtype = dtype, .int8 = int8, .overflows_as_fp16 = overflows()};
  }
  /// Plus `earlier`, if there is one.
  [[nodiscard]] Gemm weight_gradient(const MatrixRef& grad_y, const MatrixRef& x,
                                     const MatrixRef& earlier = {}) const {
    return {.a = grad_y.t(),
            .b = x,
            .dtype = dtype,
            .int8 = int8,
            .addend = earlier,
            .overflows_as_fp16 = overflows()};
  }

 private:
  [[nodiscard]] bool overflows() const { return gradients_overflow && dtype == at::kHalf; }
};

/// How the caller has passed a weight. Its gradient gets the same order.
struct WeightOrder {
  bool is_transposed = false;  ///< It is (in, out).
  bool is_column_major = false;
};
/// Works out `product`, the gradient for this input of the running autograd node, and adds it
/// straight to the parameter's `.grad` where it can. Returns what the node must return.
at::Tensor deliver_weight_gradient(std::size_t input, Gemm product, WeightOrder order = {});

/// gelu(input weight^T + bias + lora_scale (input lora_a^T) lora_b^T). All but the first product is
/// optional.
struct LinearCall {
  at::Tensor input;   ///< (..., in)
  at::Tensor weight;  ///< (out, in), (in, out) if `weight_is_transposed`, or quantized.
  at::Tensor bias = {};
  c10::ScalarType dtype;  ///< Of the operands and the result.
  bool weight_is_transposed = false;
  at::Tensor lora_a = {};  ///< (rank, in)
  at::Tensor lora_b = {};  ///< (out, rank)
  double lora_scale = 1;
  bool gelu = false;
  bool int8 = multiplies_in_int8();
};

/// For ordinary, readable tensors whose shapes have been checked. On a GPU they must have `dtype`.
/// It records history, and each gradient is written in its own tensor's type, never rounded on the
/// way.
at::Tensor own_linear(const LinearCall& call);

}  // namespace ampengine::detail
