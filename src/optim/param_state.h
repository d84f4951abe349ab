// What a fused optimizer keeps for one parameter, whichever its rule is.
#pragma once

#include <torch/optim/optimizer.h>

#include <array>

#include "optim/compact_state.h"
#include "optim/fused_options.h"
#include "optim/state_reader.h"

namespace ampengine::detail {

/// The sharding of compact state's scales, which follow the elements that they belong to.
distributed::Sharding sharding_of_scales(distributed::Sharding of_codes);
/// Whether the "order" that was saved with compact state, or its absence, is that of this layout.
bool is_order_of(const at::Tensor& saved_order, const distributed::Sharding& sharding);

struct FusedParamState final : torch::optim::OptimizerParamState {
  /// It has no arrays until `follow` gives it zeros.
  FusedParamState(kernels::RuleId its_rule, std::int64_t steps, c10::Device device);

  /// In these two, sharded state is stubs. Full state becomes compact, or compact state full, where
  /// the options ask for it.
  static std::unique_ptr<FusedParamState> read(StateReader& from, const std::string& prefix,
                                               const at::Tensor& parameter,
                                               const FusedOptions& options);
  void write(const std::string& prefix, Copy copy, StateDict& to) const;

  /// Whether `follow` can be called. In both functions `weight` must be dense.
  [[nodiscard]] bool fits(const at::Tensor& weight, kernels::RuleId wanted) const;
  /// Takes the weight's device, type and order in memory, and becomes compact or full as `wanted`.
  /// Any of the first `arrays_in_use` state arrays that is missing starts at zero.
  void follow(const at::Tensor& weight, kernels::RuleId wanted, std::size_t arrays_in_use = 0);
  [[nodiscard]] bool has_arrays(std::size_t count) const {
    return count == 0 || arrays[count - 1].defined();
  }
  /// Moves its values into the tensors of `old`, which a CUDA graph may point at, where it can.
  void take_memory_of(const FusedParamState& old);
  /// Keeps only this rank's shard of a state that is whole.
  void shard(const distributed::Sharding& how, const at::Tensor& weight);
  /// Makes a sharded state whole. All of the group's ranks must call it.
  void unshard(distributed::Group& group, const char* call);
  /// Sets all to zero, in place, which is as good as no state.
  void clear() const;

  [[nodiscard]] CompactMoments compact() const { return {arrays[0], arrays[1], arrays[2]}; }

  [[nodiscard]] std::unique_ptr<OptimizerParamState> clone() const override {
    return std::make_unique<FusedParamState>(*this);
  }

  kernels::RuleId rule;
  at::Tensor step;                                    ///< One int64 on the parameter's device.
  std::array<at::Tensor, kernels::kMaxState> arrays;  ///< In the order of the rule's `kState`.
  at::Tensor scratch;
  std::optional<distributed::Sharding> sharding;  ///< If the arrays are only this rank's shards.

 private:
  [[nodiscard]] bool is_scales(std::size_t n) const { return rule == kCompactAdam && n == 2; }
  [[nodiscard]] distributed::Shard shard_of_array(std::size_t n) const;
  void set(const CompactMoments& moments);
};

}  // namespace ampengine::detail
