// Ties a plain optimizer to its wrapper, so that saving and loading do the same through either.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

#include "ampengine/optim/state_dict.h"

namespace ampengine::detail {

class AMPOptimizerImpl;

/// Returns what `keep_for_wrapper` was given, unless the optimizer has trained or been replaced
/// since.
StateDict link_wrapper(const torch::optim::Optimizer& optimizer,
                       std::weak_ptr<AMPOptimizerImpl*> wrapper);
/// The latest wrapper around the optimizer, or null if there is none, or it has ended.
AMPOptimizerImpl* wrapper_of(const torch::optim::Optimizer& optimizer);

/// For the parts of a checkpoint that only a wrapper has a place for, where there is none yet.
void keep_for_wrapper(const torch::optim::Optimizer& optimizer, StateDict state);

}  // namespace ampengine::detail
