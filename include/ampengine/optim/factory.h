#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <string_view>
#include <vector>

#include "ampengine/optim/config.h"
#include "ampengine/optim/optimizer_ref.h"

namespace ampengine {

/// Makes a fused optimizer. `name` is its class without "Fused", in any letter case, or "adamw".
std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<ParamGroup>& groups,
                                                       double lr, OptimizerConfig config = {});
std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<at::Tensor>& parameters,
                                                       double lr, OptimizerConfig config = {});

/// Adds a group to a fused or a stock optimizer, given by reference or by `shared_ptr`. Unlike
/// LibTorch's own method, it keeps every option that the group sets, a decay of 0 included.
void add_param_group(const detail::OptimizerRef& optimizer, const ParamGroup& group);

}  // namespace ampengine
