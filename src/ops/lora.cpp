#include "ampengine/ops/lora.h"

#include <cmath>

#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"

namespace ampengine {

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
    return detail::own_linear({.input = x,
                               .weight = weight,
                               .bias = bias,
                               .dtype = type,
                               .lora_a = a,
                               .lora_b = b,
                               .lora_scale = scale});
  }
  const at::Tensor input = x.to(type);  // one cast for both of its uses
  return at::add(at::linear(input, weight, bias), at::linear(at::linear(input, a), b), scale);
}

}  // namespace ampengine
