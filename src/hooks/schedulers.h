// The state of LibTorch's schedulers, which offer no way to save it. Tested on LibTorch 2.11
// and 2.16.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

namespace ampengine::detail {

/// All the state of an `LRScheduler` besides the groups' rates.
unsigned& step_count(torch::optim::LRScheduler& scheduler);

/// The members of a `ReduceLROnPlateauScheduler` that its `step` changes.
struct PlateauState {
  float& best;
  int& num_bad_epochs;
  int& cooldown_counter;
  int& last_epoch;
};
PlateauState plateau_state(torch::optim::ReduceLROnPlateauScheduler& scheduler);

}  // namespace ampengine::detail
