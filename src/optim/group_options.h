// A fused optimizer's options as LibTorch's `OptimizerParamGroup` holds them.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

#include "optim/fused_options.h"

namespace ampengine::detail {

/// LibTorch programs change a group's options by casting them to the optimizer's options type. So
/// the result is an `SGDOptions` for SGD, and else an `AdamWOptions`, whose fields all count.
std::unique_ptr<torch::optim::OptimizerOptions> as_group_options(const FusedOptions& options);

/// With what was written through such a cast. Throws if they are another optimizer's options.
const FusedOptions& fused_options(const torch::optim::OptimizerOptions& options, const char* call);
const FusedOptions& fused_options(const torch::optim::OptimizerParamGroup& group, const char* call);

/// In place: callers may hold a reference to the options.
void assign_options(torch::optim::OptimizerOptions& options, const FusedOptions& values);

}  // namespace ampengine::detail
