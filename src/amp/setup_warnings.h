// Warnings, given when an optimizer is wrapped, of what would otherwise show only after training.
#pragma once

#include "step/step.h"

namespace ampengine::detail {

/// Warns if a checkpoint's header may have no room for all parameters. `model` may be null.
void warn_if_too_many_to_save(const Step& step, const torch::nn::Module* model, const char* call);

}  // namespace ampengine::detail
