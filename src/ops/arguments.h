// Checks of the layers' tensors. `call` and `name` go into the error's message.
#pragma once

#include <ATen/core/Tensor.h>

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

}  // namespace ampengine::detail
