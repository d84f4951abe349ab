// `DataParallelOptions::shard_state`: what an optimizer keeps for each parameter is cut into a
// shard for each DATA rank.
#pragma once

#include "optim/weight_average.h"

namespace ampengine::detail {

/// Throws, naming the cause, unless this optimizer's state can be sharded.
void require_shardable(const torch::optim::Optimizer& optimizer, const char* call);

/// Converts between whole and sharded state, masters and averages. The last two may be null.
struct ShardedState {
  /// For a new wrapper: makes the masters whole that an earlier optimizer has cut in another way,
  /// as Muon does. All ranks must call it.
  void take_over(const char* call) const;
  /// Gives each parameter a `Shard` of its present memory.
  void bind(const char* call) const;
  /// The same, and cuts down whatever is whole. It does not communicate, and costs little when
  /// nothing has changed.
  void shard(const char* call) const;
  /// Makes all that is kept for these parameters whole again. All ranks must call it.
  void unshard(const std::vector<at::Tensor>& parameters, const char* call) const;
  /// Whether any parameter has sharded state.
  [[nodiscard]] bool has_sharded_state() const;

  torch::optim::Optimizer& optimizer;
  Masters* masters;
  WeightAverage* average;
};

}  // namespace ampengine::detail
