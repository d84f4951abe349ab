// What saving and loading share about `CheckpointOptions`.
#pragma once

#include "ampengine/io/checkpoint_file.h"
#include "base/require.h"

namespace ampengine::io {

/// All the state of LibTorch's schedulers besides the groups' rates. It is a protected member.
inline unsigned& step_count(torch::optim::LRScheduler& scheduler) {
  struct Access : torch::optim::LRScheduler {
    static auto member() { return &Access::step_count_; }
  };
  return scheduler.*Access::member();
}

inline void check_scaler(detail::AnyOptimizer optimizer, const CheckpointOptions& options,
                         const char* call) {
  detail::require(optimizer.wrapper == nullptr || options.scaler == nullptr, call,
                  ": options.scaler is set, but the AMPOptimizer brings its own; leave it null");
}

}  // namespace ampengine::io
