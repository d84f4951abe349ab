// What the fused optimizers keep in LibTorch's group options.
#pragma once

#include <torch/optim/optimizer.h>

#include <array>
#include <memory>

#include "ampengine/optim/config.h"
#include "ampengine/optim/fused.h"
#include "kernels/tables.h"
#include "runtime/layout.h"

namespace ampengine::detail {

struct FusedOptions final : torch::optim::OptimizerOptions {
  /// The algorithm's defaults.
  explicit FusedOptions(Algorithm which);

  /// A checked copy, changed where `config` is set.
  [[nodiscard]] FusedOptions with(const OptimizerConfig& config, const char* call) const;
  /// The same for one group among several, which cannot have its own `max_grad_norm`.
  [[nodiscard]] FusedOptions for_group(const OptimizerConfig& config, const char* call) const;
  void check(const char* call) const;
  /// The options that this group uses.
  [[nodiscard]] OptimizerConfig config() const;
  /// Throws for a parameter that the group cannot take.
  [[nodiscard]] kernels::Method method_for(const at::Tensor& parameter, const char* call) const;

  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<FusedOptions>(*this);
  }
  [[nodiscard]] double get_lr() const override { return hyper.lr; }
  void set_lr(double lr) override { hyper.lr = lr; }

  Algorithm algorithm;
  kernels::Hyper hyper;
  double max_grad_norm;
  bool compact_state = false;
  bool use_muon = false;
  std::int64_t ns_steps = 5;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  bool match_rms_adamw = false;

 private:
  // Muon's and AdamW's groups have different defaults for these two.
  bool eps_given_ = false;
  bool decay_given_ = false;
};

/// Throws if someone gave the group another optimizer's options.
const FusedOptions& fused_options(const torch::optim::OptimizerParamGroup& group, const char* call);

inline bool is_fused(const torch::optim::Optimizer& optimizer) {
  return dynamic_cast<const FusedOptimizer*>(&optimizer) != nullptr;
}

}  // namespace ampengine::detail
