#include "ampengine/ops/gelu.h"

#include "base/require.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

using kernels::cpu::GeluForm;

struct GeluFunction {
  /// `known` is null, or the result. As a pointer, it is no input to autograd.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, GeluForm form,
                            const at::Tensor* known) {
    context->save_for_backward({input});
    context->saved_data["tanh"] = form == GeluForm::kTanh;
    return known != nullptr ? *known : values(input, form);
  }

  static at::Tensor values(const at::Tensor& input, GeluForm form) {
    const at::Tensor x = dense(input);
    at::Tensor y = empty_output(x.sizes(), x.scalar_type());
    const auto& set = cpu_instruction_set();
    over_pieces(x, [&](const Piece& piece) {
      set.gelu(form, piece.dtype, piece.of(x), piece.of(y), piece.size);
    });
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::Tensor input = context->get_saved_variables()[0];
    const GeluForm form = context->saved_data["tanh"].toBool() ? GeluForm::kTanh : GeluForm::kExact;
    if (at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grads[0])) {
      // This one can be differentiated again.
      return {at::gelu_backward(grads[0], input, form == GeluForm::kTanh ? "tanh" : "none")};
    }
    const at::Tensor x = dense(input);
    const at::Tensor grad_y = dense(grads[0]);
    const at::Tensor grad_x = empty_output(x.sizes(), x.scalar_type());
    const auto& set = cpu_instruction_set();
    over_pieces(x, [&](const Piece& piece) {
      set.gelu_backward(form, piece.dtype, piece.of(x), piece.of(grad_y), piece.of(grad_x),
                        piece.size);
    });
    return {grad_x};
  }
};

}  // namespace

at::Tensor record_gelu_tanh(const at::Tensor& x, const at::Tensor& activated) {
  return LikeBuiltIn<GeluFunction>::apply(x, GeluForm::kTanh, &activated);
}

at::Tensor own_gelu(const at::Tensor& x, bool tanh_form) {
  const GeluForm form = tanh_form ? GeluForm::kTanh : GeluForm::kExact;
  if (needs_history(x)) return LikeBuiltIn<GeluFunction>::apply(x, form, nullptr);
  note_reads(x);
  return GeluFunction::values(x, form);
}

}  // namespace detail

at::Tensor gelu_tanh(const at::Tensor& x) {
  detail::require(x.defined(), "gelu_tanh: the input is an undefined tensor");
  return detail::is_ordinary_cpu_tensor(x) ? detail::own_gelu(x, /*tanh_form=*/true)
                                           : at::gelu(x, "tanh");
}

}  // namespace ampengine
