// Collects what a fused update needs of each parameter. It creates the state where that is missing.
#pragma once

#include <span>

#include "optim/param_store.h"
#include "optim/param_tensors.h"

namespace ampengine::detail {

/// Neighbours in a `ParamStore` that share their options.
struct FusedGroup {
  torch::optim::Optimizer* optimizer;  ///< Of joined optimizers, the member that has their state.
  const FusedOptions* options;
  std::size_t begin;
  std::size_t end;
};
/// `checked`: it throws for options that are out of range, as `set_lr` takes anything.
std::vector<FusedGroup> fused_groups(const torch::optim::Optimizer& optimizer, const char* call,
                                     bool checked = true);

/// For those of the groups' parameters that have a gradient or, if sharded, whose shards have.
StepTensors gather_for_update(ParamStore& store, std::span<const FusedGroup> groups,
                              const char* call);

/// Throws if two parameters share memory, which an update would write twice.
void require_separate(const std::vector<at::Tensor>& parameters, const char* call);

}  // namespace ampengine::detail
