#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>
#include <vector>

namespace ampengine {

/// An optional pair of numbers that can also be written `{0.9, 0.95}`.
struct Betas : std::optional<std::tuple<double, double>> {
  using optional::optional;
  Betas(double first, double second) : optional(std::in_place, first, second) {}
};

/// Options of an optimizer or of one group. An unset field takes the optimizer's value.
struct OptimizerConfig {
  std::optional<double> lr = std::nullopt;             ///< 1e-3
  Betas betas = std::nullopt;                          ///< 0.9, 0.999
  std::optional<double> eps = std::nullopt;            ///< Adam 1e-8, LAMB 1e-6
  std::optional<double> weight_decay = std::nullopt;   ///< Adam 0, AdamW and LAMB 0.01
  std::optional<bool> bias_correction = std::nullopt;  ///< On
  /// On: the decay is added to the update. Off: it is added to the gradient, as an L2 penalty.
  std::optional<bool> adamw_mode = std::nullopt;
  /// LAMB only, and one value for all groups: their gradients are clipped together to this norm.
  /// The default is 1; infinity turns it off.
  std::optional<double> max_grad_norm = std::nullopt;
  /// LAMB only. On, the default: a gradient enters the first moment times 1 - beta1.
  std::optional<bool> grad_averaging = std::nullopt;
  /// LAMB only. On: tensors without weight decay also get a trust ratio.
  std::optional<bool> use_nvlamb = std::nullopt;
};

struct ParamGroup {
  std::vector<at::Tensor> params = {};
  OptimizerConfig config = {};
};

}  // namespace ampengine
