#include "ampengine/ops/gelu.h"

#include "base/require.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct GeluTanh {
  /// `known` is null, or the result. As a pointer, it is no input to autograd.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor* known) {
    context->save_for_backward({input});
    if (known != nullptr) return *known;
    const at::Tensor x = dense(input);
    at::Tensor y = at::empty(x.sizes(), x.options());
    const auto& set = cpu_instruction_set();
    over_pieces(x, [&](const Piece& piece) {
      set.gelu(piece.dtype, piece.of(x), piece.of(y), piece.size);
    });
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::Tensor input = context->get_saved_variables()[0];
    if (at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grads[0])) {
      return {at::gelu_backward(grads[0], input, "tanh")};  // which can be differentiated again
    }
    const at::Tensor x = dense(input);
    const at::Tensor grad_y = dense(grads[0]);
    const at::Tensor grad_x = at::empty(x.sizes(), x.options());
    const auto& set = cpu_instruction_set();
    over_pieces(x, [&](const Piece& piece) {
      set.gelu_backward(piece.dtype, piece.of(x), piece.of(grad_y), piece.of(grad_x), piece.size);
    });
    return {grad_x};
  }
};

}  // namespace

at::Tensor record_gelu_tanh(const at::Tensor& x, const at::Tensor& activated) {
  return LikeBuiltIn<GeluTanh>::apply(x, &activated);
}

}  // namespace detail

at::Tensor gelu_tanh(const at::Tensor& x) {
  detail::require(x.defined(), "gelu_tanh: the input is an undefined tensor");
  return detail::is_ordinary_cpu_tensor(x)
             ? detail::LikeBuiltIn<detail::GeluTanh>::apply(x, nullptr)
             : at::gelu(x, "tanh");
}

}  // namespace ampengine
