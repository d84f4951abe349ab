// The linear layers with an adapter, a quantized weight or both.
#include "ampengine/ops/lora.h"

#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"
#include "ops/linear_arguments.h"
#include "runtime/quantized_data.h"

namespace ampengine {
namespace detail {
namespace {

/// `quantized` may be null, and otherwise stands for the call's weight.
at::Tensor run_layer(const char* name_of_call, LinearCall call, const QuantizedWeight* quantized,
                     bool has_lora) {
  if (quantized != nullptr) {
    checked_data(name_of_call, *quantized);
    call.weight = stand_in_for(*quantized, call.input);
  }
  check_linear_call(name_of_call, call, has_lora);
  call.dtype = type_under_autocast(call.input);
  const std::array operands = {&call.input, &call.weight, &call.bias, &call.lora_a, &call.lora_b};
  // On a GPU our function is only for a quantized weight, of which autograd would keep a copy.
  const bool fits_kernel = std::ranges::all_of(operands, [&](const at::Tensor* tensor) {
    return !tensor->defined() || (is_ordinary_tensor(*tensor) && is_readable(*tensor) &&
                                  (tensor->is_cpu() || quantized != nullptr));
  });
  if (quantized != nullptr) {
    call.weight = fits_kernel ? quantized->data()
                              : dequantized(quantized->data(), quantized->columns(), call.dtype);
  }
  if (fits_kernel) {
    for (at::Tensor* tensor : operands) {
      if (tensor->defined() && !tensor->is_cpu() && !is_quantized(*tensor))
        *tensor = tensor->to(call.dtype);
    }
    return own_linear(call);
  }
  const at::Tensor input = call.input.to(call.dtype);  // one cast for both of its uses
  const at::Tensor y = at::linear(input, call.weight, call.bias);
  return has_lora
             ? at::add(y, at::linear(at::linear(input, call.lora_a), call.lora_b), call.lora_scale)
             : y;
}

}  // namespace
}  // namespace detail

at::Tensor lora_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       const at::Tensor& a, const at::Tensor& b, double scale) {
  return detail::run_layer("lora_linear",
                           {.input = x,
                            .weight = weight,
                            .bias = bias,
                            .dtype = {},
                            .lora_a = a,
                            .lora_b = b,
                            .lora_scale = scale},
                           nullptr, /*has_lora=*/true);
}

at::Tensor lora_linear(const at::Tensor& x, const QuantizedWeight& weight, const at::Tensor& bias,
                       const at::Tensor& a, const at::Tensor& b, double scale) {
  return detail::run_layer("lora_linear",
                           {.input = x,
                            .weight = {},
                            .bias = bias,
                            .dtype = {},
                            .lora_a = a,
                            .lora_b = b,
                            .lora_scale = scale},
                           &weight, /*has_lora=*/true);
}

at::Tensor linear(const at::Tensor& x, const QuantizedWeight& weight, const at::Tensor& bias) {
  return detail::run_layer("linear", {.input = x, .weight = {}, .bias = bias, .dtype = {}}, &weight,
                           /*has_lora=*/false);
}

}  // namespace ampengine
