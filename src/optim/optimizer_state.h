#pragma once

#include <torch/optim/optimizer.h>

#include "optim/state_reader.h"

namespace ampengine::detail {

/// A copy of options ("param_groups.0.lr") and per-parameter state ("state.3.exp_avg"). An
/// optimizer whose fields are not known here is stored as the bytes of its own `save` ("archive").
StateDict optimizer_state(const torch::optim::Optimizer& optimizer);

/// Takes all the names that `reader` has left. If it throws, the optimizer is unchanged.
void load_optimizer_state(torch::optim::Optimizer& optimizer, StateReader& reader);

}  // namespace ampengine::detail
