// Checks of the layers' tensors. `call` and `name` go into the error's message.
#pragma once

#include <ATen/core/Tensor.h>

#include "ampengine/ops/quantized.h"
#include "base/require.h"
#include "runtime/layout.h"

namespace ampengine::detail {

inline void require_floating(const char* call, const char* name, const at::Tensor& tensor) {
  require(tensor.defined(), call, ": ", name, " is an undefined tensor");
  require(kernel_dtype(tensor.scalar_type()).has_value(), call, ": ", name, " has type ",
          tensor.scalar_type(), "; fp32, fp16, bf16 and fp64 are supported");
}

/// A further tensor of a call, which must be floating-point and on the device of the `first`.
inline void require_beside(const at::Tensor& first, const char* call, const char* name,
                           const at::Tensor& tensor) {
  require_floating(call, name, tensor);
  require(tensor.device() == first.device(), call, ": ", name, " is on ", tensor.device(),
          " and the first argument on ", first.device(), "; all must be on one device");
}

/// The weight's data, which a module's `to(dtype)` may have changed since its construction.
const at::Tensor& checked_data(const char* call, const QuantizedWeight& weight);

/// For the checks of a call: a weight without values, of this one's shape and device and of the
/// type of `x`.
inline at::Tensor stand_in_for(const QuantizedWeight& weight, const at::Tensor& x) {
  const at::Tensor one = weight.data().new_empty({}, x.defined() ? x.scalar_type() : at::kFloat);
  return one.expand({weight.rows(), weight.columns()});
}

}  // namespace ampengine::detail
