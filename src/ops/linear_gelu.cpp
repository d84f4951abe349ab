#include "ampengine/ops/gelu.h"
#include "hooks/dispatch.h"
#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "runtime/cublas_lt.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// For 16-bit matrices on a GPU.
struct LinearGeluFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const std::optional<at::Tensor>& maybe_bias, bool for_backward) {
    const at::Tensor bias = maybe_bias.value_or(at::Tensor());
    at::Tensor output = x.new_empty({x.size(0), weight.size(0)});
    at::Tensor before_gelu = for_backward ? at::empty_like(output) : at::Tensor();
    if (!gemm_with_gelu(dense(x), dense(weight), dense(bias), output, before_gelu)) {
      before_gelu = at::linear(x, weight, bias);
      at::gelu_out(output, before_gelu, "tanh");
    }
    context->save_for_backward({x, weight, bias, before_gelu});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor& bias = saved[2];
    // For `create_graph`, GELU's input needs a history.
    const at::Tensor grad = at::gelu_backward(
        grads[0], at::GradMode::is_enabled() ? at::linear(x, weight, bias) : saved[3], "tanh");
    return {context->needs_input_grad(0) ? grad.mm(weight) : at::Tensor(),
            context->needs_input_grad(1) ? grad.t().mm(x) : at::Tensor(),
            bias.defined() && context->needs_input_grad(2) ? grad.sum(0) : at::Tensor()};
  }
};

}  // namespace
}  // namespace detail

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
  bool has_epilogue = x.is_cuda() && c10::isReducedFloatingType(type);
  bool for_backward = false;
  for (const at::Tensor* tensor : {&x, &weight, &bias}) {
    if (!tensor->defined()) continue;
    require(detail::type_under_autocast(*tensor) == type, kCall, ": x is ", x.scalar_type(),
            " and weight or bias ", tensor->scalar_type(),
            "; outside autocast they must have one type");
    has_epilogue = has_epilogue && detail::is_ordinary_tensor(*tensor) && tensor->numel() > 0;
    for_backward = for_backward || (at::GradMode::is_enabled() && tensor->requires_grad());
  }
  if (!has_epilogue) return gelu_tanh(at::linear(x, weight, bias));

  const detail::NoAutocast no_autocast;
  at::DimVector shape(x.sizes());
  shape.back() = weight.size(0);
  return detail::LikeBuiltIn<detail::LinearGeluFunction>::apply(
             x.to(type).reshape({-1, x.size(-1)}), weight.to(type),
             detail::if_defined(bias.defined() ? bias.to(type) : bias), for_backward)
      .view(shape);
}

}  // namespace ampengine
