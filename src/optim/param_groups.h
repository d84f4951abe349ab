#pragma once

#include <torch/optim/optimizer.h>

#include <unordered_set>
#include <vector>

#include "ampengine/optim/config.h"

namespace ampengine::detail {

/// `add_param_group`, with `call` in its messages. Of joined optimizers, the last gets it.
void append_group(torch::optim::Optimizer& whole, const ParamGroup& group, const char* call);

/// The tensors without repeats, in their order.
std::vector<at::Tensor> unique_tensors(const std::vector<at::Tensor>& tensors, const char* call);

/// Removes repeats of a parameter within a group. A parameter that two groups list is refused,
/// before anything changes: its options would be ambiguous.
void list_once(torch::optim::Optimizer& optimizer, const char* call);

/// Every group's parameters in turn. Messages and saved state number parameters in this order.
std::vector<at::Tensor> all_parameters(const torch::optim::Optimizer& optimizer);

/// Of their `TensorImpl`s, which tell tensors apart.
std::unordered_set<const void*> addresses_of(const std::vector<at::Tensor>& tensors);

/// The CUDA graph capture that is going on on the first GPU among the parameters' devices, or 0.
std::uint64_t capture_of_first_gpu(const std::vector<at::Tensor>& parameters);
/// Throws if a graph is being captured, and its replays would not do all that this step does.
void require_replayable(const torch::optim::Optimizer& optimizer,
                        const std::vector<at::Tensor>& parameters);

}  // namespace ampengine::detail
