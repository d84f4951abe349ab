#pragma once

#include <torch/optim/optimizer.h>

#include "ampengine/optim/config.h"

namespace ampengine::detail {

/// `add_param_group`, with `call` in its messages.
void append_group(torch::optim::Optimizer& optimizer, const ParamGroup& group, const char* call);

}  // namespace ampengine::detail
