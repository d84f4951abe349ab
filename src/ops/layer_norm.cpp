#include "ops/cpu_op.h"
#include "ops/stock_layers.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor dense_fp32(const at::Tensor& tensor) {
  return tensor.defined() ? dense(tensor.to(at::kFloat)) : tensor;
}

/// A kernel's arguments, and the tensors that they point into.
struct NormOperands {
  NormOperands(const at::Tensor& any_input, const at::Tensor& any_weight,
               const at::Tensor& any_bias)
      : input(dense(any_input)), weight(dense_fp32(any_weight)), bias(dense_fp32(any_bias)) {}

  [[nodiscard]] kernels::cpu::LayerNorm with(const at::Tensor& statistics, double eps) const {
    return {.dtype = dtype_of(input),
            .input = address_of(input),
            .weight = static_cast<const float*>(address_of(weight)),
            .bias = static_cast<const float*>(address_of(bias)),
            .statistics = static_cast<float*>(address_of(statistics)),
            .width = input.numel() / statistics.size(0),
            .eps = static_cast<float>(eps)};
  }

  at::Tensor input, weight, bias;
};

struct LayerNormFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& maybe_weight,
                            const std::optional<at::Tensor>& maybe_bias, std::int64_t width,
                            double eps) {
    const at::Tensor weight = maybe_weight.value_or(at::Tensor());
    const at::Tensor bias = maybe_bias.value_or(at::Tensor());
    const std::int64_t rows = input.numel() / width;
    const at::Tensor statistics = empty_output({rows, 2}, at::kFloat);
    context->save_for_backward({input, weight, bias, statistics});
    context->saved_data["eps"] = eps;
    const NormOperands operands(input, weight, bias);
    const kernels::cpu::LayerNorm norm = operands.with(statistics, eps);
    at::Tensor out = empty_output(input.sizes(), input.scalar_type());
    kernels::cpu::share_out(libtorch_threads(), rows, 1 + kernels::kChunkSize / width,
                            [&, to = address_of(out)](std::int64_t begin, std::int64_t end) {
                              cpu_instruction_set().layer_norm(norm, to, begin, end);
                            });
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor& statistics = saved[3];
    const double eps = context->saved_data["eps"].toDouble();
    const std::int64_t width = input.numel() / statistics.size(0);
    if (at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grads[0])) {
      return differentiate({input, saved[1], saved[2]}, grads[0], [&](const variable_list& in) {
        const auto flat = [](const at::Tensor& x) { return x.defined() ? x.flatten() : x; };
        return at::layer_norm(in[0].reshape({-1, width}), width, flat(in[1]), flat(in[2]), eps)
            .view(input.sizes());
      });
    }

    const NormOperands operands(input, saved[1], {});
    const kernels::cpu::LayerNorm norm = operands.with(statistics, eps);
    const at::Tensor grad_output = dense(grads[0]);
    variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = empty_output(input.sizes(), input.scalar_type());
    const at::Tensor sums = sum_over_rows(
        statistics.size(0), 2 * width, [&](std::int64_t begin, std::int64_t end, float* partial) {
          cpu_instruction_set().layer_norm_backward(norm,
                                                    {.output = address_of(grad_output),
                                                     .input = address_of(result[0]),
                                                     .weight = partial,
                                                     .bias = partial + width},
                                                    begin, end);
        });
    for (const int i : {1, 2}) {
      if (saved[i].defined() && saved[i].requires_grad())
        result[i] = sums.narrow(0, (i - 1) * width, width).view(saved[i].sizes()).clone();
    }
    return result;
  }
};

}  // namespace

at::Tensor own_layer_norm(const at::Tensor& input, std::int64_t width, const at::Tensor& weight,
                          const at::Tensor& bias, double eps) {
  return LikeBuiltIn<LayerNormFunction>::apply(input, if_defined(weight), if_defined(bias), width,
                                               eps);
}

}  // namespace ampengine::detail
