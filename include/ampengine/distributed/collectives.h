// Every rank of the group makes the same call, on a dense tensor of one shape and type. CPU tensors
// travel by Gloo, and the call waits. CUDA tensors travel by NCCL, in the order of the current
// stream. Autograd does not see these calls. Ranks are places in the group.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "ampengine/distributed/ranks.h"

namespace ampengine {

enum class ReduceOp : std::uint8_t { kSum, kMin, kMax };

void barrier(ParallelMode mode = ParallelMode::GLOBAL);

// These three work in place.
void all_reduce(const at::Tensor& tensor, ParallelMode mode = ParallelMode::GLOBAL,
                ReduceOp op = ReduceOp::kSum);
void broadcast(const at::Tensor& tensor, int from_rank = 0,
               ParallelMode mode = ParallelMode::GLOBAL);
/// Changes only the tensor of `to_rank`.
void reduce(const at::Tensor& tensor, int to_rank = 0, ParallelMode mode = ParallelMode::GLOBAL,
            ReduceOp op = ReduceOp::kSum);

/// Every rank's tensor, stacked along a new first dimension.
at::Tensor all_gather(const at::Tensor& tensor, ParallelMode mode = ParallelMode::GLOBAL);
/// `tensor` has a row for each rank. Rank r gets the reduction of all the rows r.
at::Tensor reduce_scatter(const at::Tensor& tensor, ParallelMode mode = ParallelMode::GLOBAL,
                          ReduceOp op = ReduceOp::kSum);

}  // namespace ampengine
