// 16-bit copies of ordinary CPU tensors, for the operators that autocast gives 16-bit operands.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

/// The tensor as `type`, without history; the tensor itself if it has that type.
at::Tensor cast_operand(const at::Tensor& tensor, c10::ScalarType type);

/// A cast whose values may be still to write, which a matmul can do as it reads them.
struct PendingCast {
  at::Tensor cast = {};
  at::Tensor source =
      {};  ///< Defined if `cast` must be filled from it. They have the same strides.
};

/// For a cast that backward will read. The uses of one fp32 weight share one cast for as long as
/// any of them holds it, which in training is from the first use in forward to the end of backward.
PendingCast plan_cast(const at::Tensor& tensor, c10::ScalarType type);

/// Such a cast, with its values.
at::Tensor cast_to_save(const at::Tensor& tensor, c10::ScalarType type);

/// `weight.to(type)`, in memory that is shared in that way. Each use has an autograd node of its
/// own, so their gradients are added up in fp32.
at::Tensor shared_cast(const at::Tensor& weight, c10::ScalarType type);

}  // namespace ampengine::detail
