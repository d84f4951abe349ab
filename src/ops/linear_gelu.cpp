#include "ampengine/ops/gelu.h"
#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"

namespace ampengine {

at::Tensor linear_gelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  using detail::require;
  constexpr const char* kCall = "linear_gelu";
  detail::require_floating(kCall, "x", x);
  detail::require_beside(x, kCall, "weight", weight);
  require(weight.dim() == 2 && x.dim() >= 1 && x.size(-1) == weight.size(1), kCall, ": x is ",
          x.sizes(), " and weight ", weight.sizes(), "; they must be [..., in] and [out, in]");
  if (bias.defined()) {
    detail::require_beside(x, kCall, "bias", bias);
    require(bias.dim() == 1 && bias.size(0) == weight.size(0), kCall, ": bias is ", bias.sizes(),
            "; it must be [", weight.size(0), "]");
  }
  const c10::ScalarType type = detail::type_under_autocast(x);
  bool has_epilogue = c10::isReducedFloatingType(type);
  for (const at::Tensor* tensor : {&x, &weight, &bias}) {
    if (!tensor->defined()) continue;
    require(detail::type_under_autocast(*tensor) == type, kCall, ": x is ", x.scalar_type(),
            " and weight or bias ", tensor->scalar_type(),
            "; outside autocast they must have one type");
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
