#pragma once

#include <cmath>
#include <tuple>

#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"

namespace ampengine::detail {

/// Checks the tensors of a public linear layer. It does not read `call.dtype`.
inline void check_linear_call(const char* name_of_call, const LinearCall& call, bool has_lora) {
  const at::Tensor& x = call.input;
  const at::Tensor& weight = call.weight;
  require_floating(name_of_call, "x", x);
  for (const auto& [name, tensor, is_there] : {std::tuple{"weight", &weight, true},
                                               {"bias", &call.bias, call.bias.defined()},
                                               {"a", &call.lora_a, has_lora},
                                               {"b", &call.lora_b, has_lora}}) {
    if (!is_there) continue;
    require_beside(x, name_of_call, name, *tensor);
    require(type_under_autocast(*tensor) == type_under_autocast(x), name_of_call, ": x is ",
            x.scalar_type(), " and ", name, " ", tensor->scalar_type(),
            "; outside autocast they must have one type");
  }
  require(weight.dim() == 2 && x.dim() >= 1 && x.size(-1) == weight.size(1), name_of_call,
          ": x is ", x.sizes(), " and weight ", weight.sizes(),
          "; they must be [..., in] and [out, in]");
  if (const at::Tensor &a = call.lora_a, &b = call.lora_b; has_lora) {
    require(a.dim() == 2 && b.dim() == 2 && a.size(1) == weight.size(1) &&
                b.size(0) == weight.size(0) && a.size(0) == b.size(1),
            name_of_call, ": a is ", a.sizes(), " and b ", b.sizes(), "; they must be [rank, ",
            weight.size(1), "] and [", weight.size(0), ", rank]");
  }
  if (const at::Tensor& bias = call.bias; bias.defined()) {
    require(bias.dim() == 1 && bias.size(0) == weight.size(0), name_of_call, ": bias is ",
            bias.sizes(), "; it must be [", weight.size(0), "]");
  }
  require(std::isfinite(call.lora_scale), name_of_call, ": scale is ", call.lora_scale,
          "; it must be finite");
}

}  // namespace ampengine::detail
