// Casts of the operands of CPU matrix multiplications. They record no autograd history.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// An ordinary CPU tensor as `type`; the tensor itself if it has that type.
///
/// The uses of one fp32 weight share one cast for as long as any of them holds it, which in
/// training is from the first use in forward to the end of backward. Do not write to the result.
at::Tensor cast_operand(const at::Tensor& tensor, c10::ScalarType type);

/// Whether this is an fp32 leaf of the autograd graph or a view of one, such as `weight.t()`.
bool is_fp32_weight(const at::Tensor& tensor);

}  // namespace ampengine::detail
