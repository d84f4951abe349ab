// With `shard_state`, a load keeps only this rank's shard of each tensor as it passes.
#pragma once

#include <map>
#include <set>
#include <string>

#include "distributed/sharding.h"
#include "io/parts.h"

namespace ampengine::io {

/// Cuts a checkpoint's tensors down to stubs. What it cannot be sure of, such as state for a
/// parameter that is being resized, it leaves whole, and `Step::shard` cuts that after the load.
class ShardReader {
 public:
  /// `cuts_weights`: the ranks that have their other shards are reading this file too.
  ShardReader(const Header& header, bool cuts_weights);

  /// Call for each optimizer, sharded or not, before any `cut`.
  void add(const OptimizerPart& part, const std::vector<NamedTensor>& parameters,
           const ModelMatch& match);
  /// A stub, or `tensor` itself.
  at::Tensor cut(const std::string& name, const at::Tensor& tensor);

 private:
  struct State {
    distributed::Sharding sharding;
    /// Whether compact state's groups are those of this layout. Decided for all its arrays at once.
    std::optional<bool> same_groups = std::nullopt;
    at::Tensor order = {};
  };
  at::Tensor cut_state(const std::string& prefix, const std::string& field, State& state,
                       const at::Tensor& tensor) const;

  bool cuts_weights_;
  std::set<std::string> in_file_;
  std::set<const void*> listed_;                          ///< By an optimizer.
  std::map<std::string, distributed::Sharding> tensors_;  ///< By their names in the file.
  std::map<std::string, State> states_;                   ///< By their prefixes in the file.
};

}  // namespace ampengine::io
