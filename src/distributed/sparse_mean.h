// Sparse gradients travel as dense ones. An optimizer that leaves the rows without a gradient alone
// must still learn which those are, to give one rank's result.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::distributed {

/// Bytes over the parameter's first `dims` dimensions: 1 where its gradient, which is sparse in no
/// more than those or undefined, has values.
at::Tensor rows_with_gradient(const at::Tensor& parameter, std::int64_t dims);

/// Makes the dense gradient of the parameter, or of its `Shard`, a sparse one of these rows.
void keep_only(const at::Tensor& rows, const at::Tensor& parameter, bool in_shard);

}  // namespace ampengine::distributed
