#pragma once

#include <torch/optim/optimizer.h>

#include "optim/state_reader.h"

namespace ampengine::detail {

/// Options ("param_groups.0.lr") and per-parameter state ("state.3.exp_avg"). An
/// optimizer whose fields are not known here is stored as the bytes of its own `save` ("archive").
/// Sharded state is stubs, which are no copies (see distributed/sharding.h).
StateDict optimizer_state(const torch::optim::Optimizer& optimizer, Copy copy = Copy::kYes);

/// Names the optimizer that saved a state, by the options that its first group has.
std::string kind_of(const StateDict& state);

/// Whether the fields of its options and state are known here.
bool has_known_state(const torch::optim::Optimizer& optimizer);

/// Throws for an optimizer whose fields are not known here and whose `save` writes nothing.
void require_savable(const torch::optim::Optimizer& optimizer, const char* call);

/// Checks the rest of `reader`, changes nothing, and returns the function that loads it. An archive
/// is checked by loading it and going back. `with_masters`: a stock optimizer's state for 16-bit
/// weights is fp32.
Commit prepare_optimizer_load(torch::optim::Optimizer& optimizer, StateReader& reader,
                              bool with_masters = false);

/// `save` and `load` for our own optimizers.
void save_state(const torch::optim::Optimizer& optimizer, torch::serialize::OutputArchive& archive);
void load_state(torch::optim::Optimizer& optimizer, torch::serialize::InputArchive& archive);

/// Calls `change` on each tensor that one of LibTorch's optimizers holds for `parameter`.
void change_stock_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                        const std::function<void(at::Tensor&)>& change);
/// Makes the 16-bit state that a stock optimizer holds for `parameter` fp32.
void widen_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);

}  // namespace ampengine::detail
