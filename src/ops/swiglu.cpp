#include "ampengine/ops/swiglu.h"

#include "ops/arguments.h"
#include "ops/kernel_op.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor plain_swiglu(const variable_list& in) { return at::silu(in[0]) * in[1]; }

/// The inputs as rows. The kernel points into these tensors.
struct SwigluRows {
  SwigluRows(const at::Tensor& any_gate, const at::Tensor& any_up)
      : gate(any_gate.resolve_neg()), up(any_up.resolve_neg()) {
    if (gate.is_contiguous() && up.is_contiguous()) return;
    for (at::Tensor* tensor : {&gate, &up})
      *tensor = with_dense_rows(tensor->reshape({-1, tensor->size(-1)}));
  }

  [[nodiscard]] kernels::Swiglu kernel() const {
    // Contiguous inputs are cut into rows that suit the kernel, whatever their shape.
    constexpr std::int64_t kRowWidth = 2048;
    const bool flat = gate.is_contiguous() && up.is_contiguous();
    const std::int64_t width = flat ? kRowWidth : gate.size(1);
    return {.rows = {.dtype = dtype_of(gate),
                     .count = (gate.numel() + width - 1) / width,
                     .width = width},
            .size = gate.numel(),
            .gate = address_of(gate),
            .up = address_of(up),
            .gate_stride = flat ? width : gate.stride(0),
            .up_stride = flat ? width : up.stride(0)};
  }

  at::Tensor gate;
  at::Tensor up;
};

struct SwigluFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    context->save_for_backward({gate, up});
    const SwigluRows rows(gate, up);
    at::Tensor output = empty_beside(gate, gate.sizes(), gate.scalar_type());
    kernels::Swiglu kernel = rows.kernel();
    kernel.output = address_of(output);
    run_rows(kernel, gate.device());
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result = context->get_saved_variables();
    if (at::GradMode::is_enabled() || !is_ordinary_tensor(grads[0]))
      return differentiate(result, grads[0].to_dense(), plain_swiglu);
    const SwigluRows rows(result[0], result[1]);
    const at::Tensor grad = dense(grads[0]);
    for (at::Tensor& each : result) each = empty_beside(grad, grad.sizes(), grad.scalar_type());
    kernels::Swiglu kernel = rows.kernel();
    kernel.grad_output = address_of(grad);
    kernel.grad_gate = address_of(result[0]);
    kernel.grad_up = address_of(result[1]);
    run_rows(kernel, grad.device());
    return result;
  }
};

}  // namespace
}  // namespace detail

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  constexpr const char* kCall = "swiglu";
  detail::require_floating(kCall, "gate", gate);
  detail::require_beside(gate, kCall, "up", up);
  detail::require(gate.sizes() == up.sizes(), kCall, ": gate is ", gate.sizes(), " and up ",
                  up.sizes(), "; they must have one shape");
  detail::require(detail::type_under_autocast(gate) == detail::type_under_autocast(up), kCall,
                  ": gate is ", gate.scalar_type(), " and up ", up.scalar_type(),
                  "; outside autocast they must have one type");
  const c10::ScalarType type = c10::promoteTypes(gate.scalar_type(), up.scalar_type());
  if (detail::is_ordinary_tensor(gate) && detail::is_ordinary_tensor(up) && gate.numel() > 0)
    return detail::LikeBuiltIn<detail::SwigluFunction>::apply(gate.to(type), up.to(type));
  const c10::ScalarType wide = detail::moment_type(type);
  return detail::plain_swiglu({gate.to(wide), up.to(wide)}).to(type);
}

}  // namespace ampengine
