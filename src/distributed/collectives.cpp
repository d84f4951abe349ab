#include "ampengine/distributed/collectives.h"

#include "base/require.h"
#include "distributed/group.h"
#include "hooks/thread_modes.h"

namespace ampengine {
namespace {

using detail::require;
using distributed::Group;

/// Checks the arguments and, for the CPU, that all ranks give the same. On a GPU that check would
/// make the host wait.
Group& group_for(const char* call, const at::Tensor& tensor, ParallelMode mode, int root = 0,
                 std::optional<ReduceOp> op = std::nullopt) {
  require(tensor.defined() && tensor.layout() == at::kStrided, call,
          ": the tensor is undefined or sparse; pass a dense one");
  const c10::ScalarType type = tensor.scalar_type();
  require(!op || (tensor.is_floating_point() && tensor.element_size() > 1) || type == at::kLong ||
              type == at::kInt || type == at::kByte || type == at::kChar ||
              (tensor.is_complex() && op == ReduceOp::kSum),
          call, ": a tensor of type ", type, " cannot be reduced this way; convert it");
  Group& group = distributed::World::get().group(mode);
  if (group.size() > 1) detail::refuse_tracing(call);
  require(root >= 0 && root < group.size(), call, ": the rank is ", root, "; it must be from 0 to ",
          group.size() - 1);
  if (tensor.is_cpu()) {
    group.meet(call, c10::str(" on ", type, " ", tensor.sizes(), " with root ", root, " and op ",
                              static_cast<int>(op.value_or(ReduceOp::kSum))));
  }
  return group;
}

at::Tensor contiguous_values(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

void in_place(const Group& group, const at::Tensor& tensor,
              const std::function<void(const at::Tensor&)>& exchange) {
  if (group.size() == 1) return;
  const at::Tensor values = contiguous_values(tensor);
  exchange(values);
  tensor.detach().copy_(values);  // also tells autograd of the write
}

}  // namespace

void barrier(ParallelMode mode) { distributed::World::get().group(mode).meet("barrier"); }

void all_reduce(const at::Tensor& tensor, ParallelMode mode, ReduceOp op) {
  Group& group = group_for("all_reduce", tensor, mode, 0, op);
  in_place(group, tensor,
           [&](const at::Tensor& values) { group.all_reduce(values, op, "all_reduce").wait(); });
}

void broadcast(const at::Tensor& tensor, int from_rank, ParallelMode mode) {
  Group& group = group_for("broadcast", tensor, mode, from_rank);
  in_place(group, tensor,
           [&](const at::Tensor& values) { group.broadcast(values, from_rank, "broadcast"); });
}

void reduce(const at::Tensor& tensor, int to_rank, ParallelMode mode, ReduceOp op) {
  Group& group = group_for("reduce", tensor, mode, to_rank, op);
  in_place(group, tensor,
           [&](const at::Tensor& values) { group.reduce(values, to_rank, op, "reduce"); });
}

at::Tensor all_gather(const at::Tensor& tensor, ParallelMode mode) {
  Group& group = group_for("all_gather", tensor, mode);
  return group.size() == 1 ? tensor.detach().unsqueeze(0).clone()
                           : group.all_gather(contiguous_values(tensor), "all_gather");
}

at::Tensor reduce_scatter(const at::Tensor& tensor, ParallelMode mode, ReduceOp op) {
  Group& group = group_for("reduce_scatter", tensor, mode, 0, op);
  require(tensor.dim() > 0 && tensor.size(0) == group.size(), "reduce_scatter: the tensor is ",
          tensor.sizes(), "; its first size must be the number of ranks, ", group.size());
  return group.size() == 1 ? tensor.detach()[0].clone()
                           : group.reduce_scatter(contiguous_values(tensor), op, "reduce_scatter");
}

}  // namespace ampengine
