// LibTorch's schedulers in a checkpoint. The rates that they have set are the optimizer's to save.
#pragma once

#include "io/checkpoint_format.h"
#include "optim/state_reader.h"

namespace ampengine::io {

/// A name that a file has if it holds a scheduler of this kind.
const char* scheduler_key(const detail::AnyScheduler& scheduler);
void add_scheduler(const detail::AnyScheduler& scheduler, Contents& contents);
/// Changes nothing. The function that it returns loads the state.
detail::Commit prepare_scheduler(const detail::AnyScheduler& scheduler, const Contents& contents);

}  // namespace ampengine::io
