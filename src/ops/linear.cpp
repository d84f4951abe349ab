#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/kernel_op.h"
#include "ops/matmul_steps.h"
#include "ops/stock_layers.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct CastAndMultiply {
  enum Input : std::uint8_t { kInput, kMatrix, kBias };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& matrix, const std::optional<at::Tensor>& bias,
                            c10::ScalarType type) {
    const at::Tensor a = cast_operand(input.resolve_neg().contiguous(), type);
    const at::Tensor b = cast_operand(matrix, type);
    // Each operand is needed only for the other's gradient.
    context->save_for_backward(
        {matrix.requires_grad() ? a : at::Tensor(), input.requires_grad() ? b : at::Tensor()});
    context->saved_data["by_columns"] = matrix.stride(0) == 1 && matrix.stride(1) != 1;
    context->saved_data["has_bias"] = bias.has_value();
    at::DimVector shape(input.sizes());
    shape.back() = matrix.size(1);
    at::Tensor out = empty_output(shape, type);
    multiply_into(as_rows(out), as_rows(a), b, bias ? bias->to(type) : at::Tensor());
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const bool by_kernels = !at::GradMode::is_enabled() && is_ordinary_cpu_tensor(grads[0]);
    const at::Tensor grad = as_rows(grads[0].to_dense().resolve_neg());
    variable_list result(3);
    if (context->needs_input_grad(kInput)) {
      const at::Tensor& b = saved[kMatrix];
      at::DimVector shape(grads[0].sizes());
      shape.back() = b.size(0);
      if (by_kernels) {
        result[kInput] = empty_output(shape, gradient_type(kInput));
        multiply_into(as_rows(result[kInput]), grad, b.t(), {});
      } else {
        result[kInput] = grad.mm(with_history_of(kMatrix, b).t()).view(shape);
      }
    }
    if (context->needs_input_grad(kMatrix)) {
      result[kMatrix] = by_kernels ? matrix_gradient(kMatrix, as_rows(saved[kInput]).t(), grad,
                                                     context->saved_data["by_columns"].toBool())
                                   : as_rows(with_history_of(kInput, saved[kInput])).t().mm(grad);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(kBias))
      result[kBias] = bias_gradient(grad);
    return result;
  }
};

struct SharedCast {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& weight,
                            c10::ScalarType type) {
    return cast_operand(weight, type);
  }
  /// Autograd itself casts the gradient to the weight's type.
  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return grads;
  }
};

}  // namespace

at::Tensor cast_and_multiply(const at::Tensor& input, const at::Tensor& matrix,
                             const at::Tensor& bias, c10::ScalarType type) {
  const NoAutocast no_autocast;
  return LikeBuiltIn<CastAndMultiply>::apply(input, matrix, if_defined(bias), type);
}

at::Tensor shared_cast(const at::Tensor& weight, c10::ScalarType type) {
  return LikeBuiltIn<SharedCast>::apply(weight, type);
}

}  // namespace ampengine::detail
