// What the fused optimizers keep in LibTorch's group options and per-parameter state.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

#include "ampengine/optim/config.h"
#include "ampengine/optim/fused.h"
#include "kernels/tables.h"
#include "optim/layout.h"

namespace ampengine::detail {

struct FusedOptions final : torch::optim::OptimizerOptions {
  /// The algorithm's defaults.
  explicit FusedOptions(Algorithm which);

  /// A checked copy, changed where `config` is set.
  [[nodiscard]] FusedOptions with(const OptimizerConfig& config, const char* call) const;
  /// The same for one group among several, which cannot have its own `max_grad_norm`.
  [[nodiscard]] FusedOptions for_group(const OptimizerConfig& config, const char* call) const;
  void check(const char* call) const;

  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<FusedOptions>(*this);
  }
  [[nodiscard]] double get_lr() const override { return hyper.lr; }
  void set_lr(double lr) override { hyper.lr = lr; }

  Algorithm algorithm;
  kernels::Hyper hyper;
  double max_grad_norm;
};

/// Throws if someone gave the group another optimizer's options.
const FusedOptions& fused_options(const torch::optim::OptimizerParamGroup& group, const char* call);

struct FusedParamState final : torch::optim::OptimizerParamState {
  [[nodiscard]] std::unique_ptr<OptimizerParamState> clone() const override {
    return std::make_unique<FusedParamState>(*this);
  }

  at::Tensor step;  ///< One int64 on the parameter's device.
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
};

inline bool is_fused(const torch::optim::Optimizer& optimizer) {
  return dynamic_cast<const FusedOptimizer*>(&optimizer) != nullptr;
}

}  // namespace ampengine::detail
