// Which ranks hold the same values of a parameter.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "distributed/world.h"

namespace ampengine::distributed {

/// What `mark_split` and `mark_expert` said.
struct Marks {
  bool split = false;
  int experts = 1;
};

/// Throws if the experts do not fit the number of DATA ranks.
Marks marks_of(const at::Tensor& parameter);

/// The ranks of this one's group that hold the same values.
Ranks holders(const at::Tensor& parameter, ParallelMode mode);

/// Whether a norm over these parameters needs other ranks' gradients.
bool is_spread(const std::vector<at::Tensor>& parameters);
/// What this rank's copy counts for in a sum over all ranks. Pipeline stages hold different
/// parameters.
double share_of(const at::Tensor& parameter);

}  // namespace ampengine::distributed
