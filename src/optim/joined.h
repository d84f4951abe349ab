// `join_optimizers`. A joined optimizer holds copies of its members' groups, and no state.
#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

namespace ampengine::detail {

/// The optimizers that were joined into this one, or else itself.
std::vector<torch::optim::Optimizer*> members_of(const torch::optim::Optimizer& optimizer);

/// LibTorch's `param_groups()` is not virtual, so users may change a group through the joined
/// optimizer or through its member. This carries each change to the other side. With `only_new` it
/// just adopts the groups that members have gained, in a time that does not grow with the others.
void sync_groups(const torch::optim::Optimizer& optimizer, bool only_new = false);

/// Whether one fused pass can update all of it. LAMB's own clip needs a norm of its own.
bool updates_in_one_pass(const torch::optim::Optimizer& optimizer);

}  // namespace ampengine::detail
