#include "ampengine/ops/gelu.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"
#include "ops/linear_arguments.h"

namespace ampengine {

at::Tensor linear_gelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  detail::check_linear_call(
      "linear_gelu", {.input = x, .weight = weight, .bias = bias, .dtype = {}}, /*has_lora=*/false);
  const c10::ScalarType type = detail::type_under_autocast(x);
  bool has_epilogue = c10::isReducedFloatingType(type);
  for (const at::Tensor* tensor : {&x, &weight, &bias}) {
    if (!tensor->defined()) continue;
    has_epilogue =
        has_epilogue && detail::is_ordinary_tensor(*tensor) && detail::is_readable(*tensor);
  }
  if (!has_epilogue) return gelu_tanh(at::linear(x, weight, bias));
  // On a GPU, autograd casts the operands and their gradients, as it does under autocast.
  const auto operand = [&](const at::Tensor& tensor) {
    return tensor.defined() && !tensor.is_cpu() ? tensor.to(type) : tensor;
  };
  return detail::own_linear({.input = operand(x),
                             .weight = operand(weight),
                             .bias = operand(bias),
                             .dtype = type,
                             .gelu = true});
}

}  // namespace ampengine
