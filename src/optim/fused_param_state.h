// What a fused optimizer keeps for one parameter.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <string>

#include "kernels/tables.h"
#include "optim/compact_moments.h"
#include "optim/state_reader.h"

namespace ampengine::detail {

/// Its tensors mean what those of `kernels::Slot` do. Those that `method` lacks are undefined.
struct FusedParamState final : torch::optim::OptimizerParamState {
  /// The state before the first step. `weight`, here and below, is plain.
  static std::unique_ptr<FusedParamState> zeros_for(const at::Tensor& weight,
                                                    kernels::Method method);
  /// Full state becomes compact, or compact state full, where `method` asks for it.
  static std::unique_ptr<FusedParamState> read(StateReader& from, const std::string& prefix,
                                               const at::Tensor& parameter, kernels::Method method);
  void write(const std::string& prefix, Copy copy, StateDict& to) const;

  [[nodiscard]] bool fits(const at::Tensor& weight, kernels::Method wanted) const {
    return exp_avg.sizes() == weight.sizes() &&
           (method == kernels::Method::kMuon) == (wanted == kernels::Method::kMuon);
  }
  /// Takes the weight's device, type and order in memory, and the wanted form. It must fit.
  void follow(const at::Tensor& weight, kernels::Method wanted);
  /// Moves its values into the tensors of `old`, which a CUDA graph may point at, where it can.
  void take_memory_of(const FusedParamState& old);
  /// In place. This is as good as no state.
  void clear() const;

  [[nodiscard]] std::unique_ptr<OptimizerParamState> clone() const override {
    return std::make_unique<FusedParamState>(*this);
  }

  kernels::Method method = kernels::Method::kAdam;
  at::Tensor step;  ///< One int64 on the parameter's device.
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor scales;
  at::Tensor direction;  ///< Scratch space, which is not saved.

 private:
  void set(const CompactMoments& moments);
};

}  // namespace ampengine::detail
