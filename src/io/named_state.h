// Turns an optimizer's state, which numbers the parameters, into one that names them, and back.
#pragma once

#include <torch/optim/optimizer.h>

#include <string>
#include <vector>

#include "ampengine/optim/state_dict.h"
#include "io/model_match.h"

namespace ampengine::io {

/// The optimizer's parameters in its order, with the model's names for them. Those that the model
/// lacks are "#0", "#1" and so on or, in a further part of a checkpoint, "#PART#0".
std::vector<NamedTensor> name_parameters(const torch::optim::Optimizer& optimizer,
                                         const std::vector<NamedTensor>& model,
                                         const std::string& part);

inline bool is_outside_model(const std::string& name) { return name.starts_with('#'); }

/// Also adds each parameter's "group.NAME" and "place.NAME".
StateDict by_name(const StateDict& numbered, const torch::optim::Optimizer& optimizer,
                  const std::vector<NamedTensor>& parameters);

/// The state for `optimizer`, whose groups and parameters may be in another order than the saved
/// ones. Parameters that only one side has go into `mismatch`, and get no saved state.
StateDict by_number(const StateDict& named, const torch::optim::Optimizer& optimizer,
                    const std::vector<NamedTensor>& parameters, Mismatch& mismatch);

}  // namespace ampengine::io
