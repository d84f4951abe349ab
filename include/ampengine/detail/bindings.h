// What the Python module needs beyond the public calls.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

#include <vector>

#include "ampengine/amp/amp_optimizer.h"

namespace torch::autograd {
struct Edge;
}

namespace ampengine::detail {

/// An optimizer's state and masters. The tensors are its own, not copies.
StateDict live_state_dict(torch::optim::Optimizer& optimizer);
StateDict live_state_dict(const AMPOptimizer& optimizer);
/// Checks everything before it changes anything.
void load_state_dict(torch::optim::Optimizer& optimizer, const StateDict& state);

/// Treats a backward pass that does not go through LibTorch's default engine like one that does.
/// `run` runs the pass. `accumulates` is false for `autograd::grad`, and `inputs` may be empty.
void run_backward_pass(const std::vector<torch::autograd::Edge>& roots, bool accumulates,
                       const std::vector<torch::autograd::Edge>& inputs,
                       c10::function_ref<void()> run);

}  // namespace ampengine::detail
