#include "ampengine/ops/gelu.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "diagnostics/require.h"
#include "optim/devices.h"
#include "optim/entries.h"

namespace ampengine {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Calls `body(dtype, at, count)` for pieces of `x`, where `at(tensor)` is the piece's address in a
/// contiguous tensor of the same size.
void over_pieces(const at::Tensor& x, const auto& body) {
  const auto dtype = detail::kernel_dtype(x.scalar_type()).value_or(kernels::Dtype{});
  const auto pieces = [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t first = begin * kernels::kChunkSize;
    const auto at = [&](const at::Tensor& tensor) {
      return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())) +
             first * x.element_size();
    };
    body(dtype, at, std::min(end * kernels::kChunkSize, x.numel()) - first);
  };
  kernels::cpu::share_out(detail::libtorch_threads(), kernels::chunks_in(x.numel()), 2, pieces);
}

struct GeluTanh : torch::autograd::Function<GeluTanh> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    const at::Tensor dense = x.resolve_neg().contiguous();
    at::Tensor y = at::empty(x.sizes(), x.options());
    const auto& set = detail::cpu_instruction_set();
    over_pieces(y, [&](auto dtype, const auto& at, std::int64_t count) {
      set.gelu(dtype, at(dense), at(y), count);
    });
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::Tensor x = context->get_saved_variables()[0];
    if (at::GradMode::is_enabled() || !detail::is_ordinary_cpu_tensor(grads[0])) {
      return {at::gelu_backward(grads[0], x, "tanh")};  // which can be differentiated again
    }
    const at::Tensor dense = x.resolve_neg().contiguous();
    const at::Tensor grad_y = grads[0].resolve_neg().contiguous();
    const at::Tensor grad_x = at::empty(x.sizes(), x.options());
    const auto& set = detail::cpu_instruction_set();
    over_pieces(x, [&](auto dtype, const auto& at, std::int64_t count) {
      set.gelu_backward(dtype, at(dense), at(grad_y), at(grad_x), count);
    });
    return {grad_x};
  }
};

}  // namespace

at::Tensor gelu_tanh(const at::Tensor& x) {
  detail::require(x.defined(), "gelu_tanh: the input is an undefined tensor");
  return detail::is_ordinary_cpu_tensor(x) ? GeluTanh::apply(x) : at::gelu(x, "tanh");
}

}  // namespace ampengine
