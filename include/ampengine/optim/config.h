#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

namespace ampengine {

/// An optional pair of numbers that can also be written `{0.9, 0.95}`.
struct Betas : std::optional<std::tuple<double, double>> {
  using optional::optional;
  Betas(double first, double second) : optional(std::in_place, first, second) {}
};

/// How Muon fits the learning rate to a matrix's shape, as in `torch.optim.Muon`.
enum class AdjustLr : std::uint8_t {
  kOriginal,       ///< Times sqrt(max(1, rows / columns)).
  kMatchRmsAdamW,  ///< Times 0.2 sqrt(max(rows, columns)), which suits AdamW's rate and decay.
};

/// Options of an optimizer or of one group. An unset field takes the optimizer's value.
/// The first defaults are Adam's; docs/optimizers.md has each optimizer's options and defaults.
struct OptimizerConfig {
  std::optional<double> lr = std::nullopt;             ///< 1e-3
  Betas betas = std::nullopt;                          ///< 0.9, 0.999
  std::optional<double> eps = std::nullopt;            ///< 1e-8
  std::optional<double> weight_decay = std::nullopt;   ///< 0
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
  /// Adam, and Muon's AdamW groups. On: moments take 8 bits each, and under `convert_to_naive_amp`
  /// so does a bf16 weight's master. It is not saved: loading converts state to the form chosen
  /// here.
  std::optional<bool> compact_state = std::nullopt;
  /// Muon only. On: the group's matrices get Muon, and the options below. Off, the default: AdamW.
  std::optional<bool> use_muon = std::nullopt;
  std::optional<double> momentum = std::nullopt;        ///< Muon 0.95, SGD and RMSprop 0
  std::optional<bool> nesterov = std::nullopt;          ///< Muon on, SGD off
  std::optional<std::int64_t> ns_steps = std::nullopt;  ///< 5
  std::optional<std::array<double, 3>> ns_coefficients = std::nullopt;  ///< 3.4445, -4.775, 2.0315
  std::optional<AdjustLr> adjust_lr_fn = std::nullopt;                  ///< `kOriginal`
  std::optional<double> alpha = std::nullopt;     ///< RMSprop's decay of the mean square: 0.99
  std::optional<bool> centered = std::nullopt;    ///< RMSprop: off
  std::optional<double> lr_decay = std::nullopt;  ///< Adagrad: 0
  std::optional<double> initial_accumulator_value = std::nullopt;  ///< Adagrad: 0
};

namespace detail {
/// Calls `visit(name, field)` for each field that a rule takes as one number.
void number_fields(OptimizerConfig& config, const auto& visit) {
  visit("lr", config.lr);
  visit("eps", config.eps);
  visit("weight_decay", config.weight_decay);
  visit("bias_correction", config.bias_correction);
  visit("adamw_mode", config.adamw_mode);
  visit("max_grad_norm", config.max_grad_norm);
  visit("grad_averaging", config.grad_averaging);
  visit("use_nvlamb", config.use_nvlamb);
  visit("momentum", config.momentum);
  visit("nesterov", config.nesterov);
  visit("ns_steps", config.ns_steps);
  visit("alpha", config.alpha);
  visit("centered", config.centered);
  visit("lr_decay", config.lr_decay);
  visit("initial_accumulator_value", config.initial_accumulator_value);
}
}  // namespace detail

struct ParamGroup {
  std::vector<at::Tensor> params = {};
  OptimizerConfig config = {};
};

}  // namespace ampengine
