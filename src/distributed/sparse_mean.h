// Sparse gradients travel as dense ones. An optimizer that leaves the rows without a gradient alone
// must still learn which those are, to give one rank's result.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::distributed {

/// Bytes over the parameter's first `dims` dimensions: 1 where `grad`, which is sparse in no more
/// than those or undefined, has values.
at::Tensor rows_with_gradient(const at::Tensor& parameter, const at::Tensor& grad,
                              std::int64_t dims);

/// A sparse tensor of these rows of `dense`, and of any other that is not zero. So a NaN that marks
/// a failed collective is never lost.
at::Tensor as_sparse(const at::Tensor& dense, const at::Tensor& rows);

/// Makes the dense gradient of the parameter, or of its `Shard`, a sparse one of these rows.
void keep_only(const at::Tensor& rows, const at::Tensor& parameter, bool in_shard);

}  // namespace ampengine::distributed
