#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "ampengine/detail/module_handle.h"
#include "ampengine/distributed/ranks.h"

namespace ampengine {

/// How an optimizer's wrapper works with the other ranks, after `init_distributed`.
struct DataParallelOptions {
  /// Off, the model is this rank's own, and the wrapper never communicates.
  bool enabled = true;
  /// Sends gradients as bf16 instead of fp32.
  bool bf16_gradients = false;
  /// Gives every rank the first rank's buffers at each update.
  bool broadcast_buffers = true;
  /// Gradients travel in buckets of at most about this size, each as soon as backward has filled
  /// it.
  std::int64_t bucket_bytes = std::int64_t{25} << 20U;
  /// Each rank holds and updates only its shard of a fused optimizer's state, masters and weight
  /// average. All ranks must then call `state_dict` and `AverageScope` together.
  bool shard_state = false;
};

/// Says that each rank of the TENSOR group holds another part of this parameter, so that a gradient
/// norm counts all the parts. Unmarked, it is taken as the same on all of them, and counts once.
void mark_split(const at::Tensor& parameter);

/// Says that `group_size` neighbouring DATA ranks each hold another expert in this parameter. It is
/// synchronised and averaged only among ranks with the same `get_rank(DATA) % group_size`. Mark it
/// before `initialize`.
void mark_expert(const at::Tensor& parameter, int group_size);

/// Gives the group's ranks the parameters and buffers of its first. Parameters that are marked as
/// different among them stay so. Throws on every rank if their models differ in names, shapes or
/// types.
void sync_model_param(detail::ModuleRef model, ParallelMode mode = ParallelMode::DATA);

/// Throws `std::runtime_error` on every rank, naming the parameter, unless the ranks that
/// `sync_model_param` would synchronise hold the same bits.
void check_equal_weights(detail::ModuleRef model, ParallelMode mode = ParallelMode::DATA);

}  // namespace ampengine
