// What a fused optimizer keeps for one parameter, whichever its rule is.
#pragma once

#include <torch/optim/optimizer.h>

#include <array>

#include "optim/compact_state.h"
#include "optim/fused_options.h"
#include "optim/state_reader.h"

namespace ampengine::detail {

struct FusedParamState final : torch::optim::OptimizerParamState {
  /// It has no arrays until `follow` gives it zeros.
  FusedParamState(kernels::RuleId its_rule, std::int64_t steps, c10::Device device);

  /// Full state becomes compact, or compact state full, where the options ask for it.
  static std::unique_ptr<FusedParamState> read(StateReader& from, const std::string& prefix,
                                               const at::Tensor& parameter,
                                               const FusedOptions& options);
  void write(const std::string& prefix, Copy copy, StateDict& to) const;

  /// Whether `follow` can be called. In both functions `weight` must be dense.
  [[nodiscard]] bool fits(const at::Tensor& weight, kernels::RuleId wanted) const;
  /// Takes the weight's device, type and order in memory, and becomes compact or full as `wanted`.
  void follow(const at::Tensor& weight, kernels::RuleId wanted, bool needs_state);
  /// Moves its values into the tensors of `old`, which a CUDA graph may point at, where it can.
  void take_memory_of(const FusedParamState& old);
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

 private:
  void set(const CompactMoments& moments);
};

}  // namespace ampengine::detail
