#include "ampengine/ops/lora.h"

#include <cmath>

#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/matmul_steps.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct LoraOptions {
  double scale;
  c10::ScalarType type;
};

/// For the CPU. The adapter's term is the addend of the large matmul, in both directions, so no
/// pass is spent on scaling or adding it.
struct LoraFunction {
  /// The bias is last because autograd does not count it if it is absent.
  enum Input : std::uint8_t { kInput, kWeight, kA, kB, kBias };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b,
                            const std::optional<at::Tensor>& bias, const LoraOptions& options) {
    const auto cast = [&](const at::Tensor& each) { return cast_operand(each, options.type); };
    variable_list saved = {cast(dense(input)), cast(weight), cast(a), cast(b)};
    const at::Tensor x = as_rows(saved[kInput]);
    const at::Tensor low_rank = empty_output({x.size(0), a.size(0)}, options.type);
    multiply_into(low_rank, x, saved[kA].t(), {}, options.scale);

    at::DimVector shape(input.sizes());
    shape.back() = weight.size(0);
    at::Tensor output = empty_output(shape, options.type);
    const at::Tensor y = as_rows(output);
    multiply_into(y, low_rank, saved[kB].t(), bias ? bias->to(options.type) : at::Tensor());
    multiply_into(y, x, saved[kWeight].t(), y);

    saved.push_back(low_rank);
    context->save_for_backward(saved);
    context->saved_data["scale"] = options.scale;
    context->saved_data["has_bias"] = bias.has_value();
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const double scale = context->saved_data["scale"].toDouble();
    const at::Tensor grad = as_rows(grads[0].to_dense().resolve_neg());
    variable_list result = !at::GradMode::is_enabled() && is_ordinary_cpu_tensor(grad)
                               ? by_kernels(context, saved, grad, scale)
                               : by_operators(context, saved, grad, scale);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(kBias))
      result.push_back(bias_gradient(grad));
    return result;
  }

  static variable_list by_kernels(AutogradContext* context, const variable_list& saved,
                                  const at::Tensor& grad, double scale) {
    const at::Tensor x = as_rows(saved[kInput]);
    const at::Tensor& low_rank = saved.back();
    const at::Tensor grad_low_rank = empty_output(low_rank.sizes(), low_rank.scalar_type());
    multiply_into(grad_low_rank, grad, saved[kB], {}, scale);
    variable_list result(kBias);
    if (context->needs_input_grad(kB))
      result[kB] = matrix_gradient(kB, grad.t(), low_rank, /*by_columns=*/false);
    if (context->needs_input_grad(kA))
      result[kA] = matrix_gradient(kA, grad_low_rank.t(), x, /*by_columns=*/false);
    if (context->needs_input_grad(kWeight))
      result[kWeight] = matrix_gradient(kWeight, grad.t(), x, /*by_columns=*/false);
    if (context->needs_input_grad(kInput)) {
      result[kInput] = empty_output(saved[kInput].sizes(), gradient_type(kInput));
      const at::Tensor rows = as_rows(result[kInput]);
      multiply_into(rows, grad_low_rank, saved[kA], {});
      multiply_into(rows, grad, saved[kWeight], rows);
    }
    return result;
  }

  /// The same gradients with a history, for `create_graph`.
  static variable_list by_operators(AutogradContext* context, const variable_list& saved,
                                    const at::Tensor& grad, double scale) {
    const auto operand = [&](Input i) { return with_history_of(i, saved[i]); };
    const at::Tensor x = as_rows(operand(kInput));
    const at::Tensor grad_low_rank = grad.mm(operand(kB)) * scale;
    variable_list result(kBias);
    if (context->needs_input_grad(kB)) result[kB] = grad.t().mm(x.mm(operand(kA).t()) * scale);
    if (context->needs_input_grad(kA)) result[kA] = grad_low_rank.t().mm(x);
    if (context->needs_input_grad(kWeight)) result[kWeight] = grad.t().mm(x);
    if (context->needs_input_grad(kInput)) {
      result[kInput] = at::addmm(grad_low_rank.mm(operand(kA)), grad, operand(kWeight))
                           .view(saved[kInput].sizes());
    }
    return result;
  }
};

}  // namespace
}  // namespace detail

at::Tensor lora_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       const at::Tensor& a, const at::Tensor& b, double scale) {
  using detail::require;
  constexpr const char* kCall = "lora_linear";
  detail::require_floating(kCall, "x", x);
  const c10::ScalarType type = detail::type_under_autocast(x);
  bool fits_kernel = true;
  for (const auto& [name, tensor] :
       {std::pair{"x", &x}, {"weight", &weight}, {"bias", &bias}, {"a", &a}, {"b", &b}}) {
    if (std::string_view(name) == "bias" && !bias.defined()) continue;
    detail::require_beside(x, kCall, name, *tensor);
    require(detail::type_under_autocast(*tensor) == type, kCall, ": x is ", x.scalar_type(),
            " and ", name, " ", tensor->scalar_type(),
            "; outside autocast they must have one type");
    fits_kernel = fits_kernel && detail::is_ordinary_cpu_tensor(*tensor) && tensor->numel() > 0 &&
                  !tensor->is_neg();
  }
  require(weight.dim() == 2 && x.dim() >= 1 && x.size(-1) == weight.size(1), kCall, ": x is ",
          x.sizes(), " and weight ", weight.sizes(), "; they must be [..., in] and [out, in]");
  require(a.dim() == 2 && b.dim() == 2 && a.size(1) == weight.size(1) &&
              b.size(0) == weight.size(0) && a.size(0) == b.size(1),
          kCall, ": a is ", a.sizes(), " and b ", b.sizes(), "; they must be [rank, ",
          weight.size(1), "] and [", weight.size(0), ", rank]");
  if (bias.defined()) {
    require(bias.dim() == 1 && bias.size(0) == weight.size(0), kCall, ": bias is ", bias.sizes(),
            "; it must be [", weight.size(0), "]");
  }
  require(std::isfinite(scale), kCall, ": scale is ", scale, "; it must be finite");

  if (fits_kernel) {
    const detail::NoAutocast no_autocast;
    return detail::LikeBuiltIn<detail::LoraFunction>::apply(
        x, weight, a, b, detail::if_defined(bias), detail::LoraOptions{scale, type});
  }
  const at::Tensor input = x.to(type);  // one cast for both of its uses
  return at::add(at::linear(input, weight, bias), at::linear(at::linear(input, a), b), scale);
}

}  // namespace ampengine
