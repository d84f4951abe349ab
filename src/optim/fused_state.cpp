#include "optim/fused_state.h"

#include <cmath>

#include "base/require.h"

namespace ampengine::detail {
namespace {

bool sets_muon_options(const OptimizerConfig& config) {
  return config.momentum || config.nesterov || config.ns_steps || config.ns_coefficients ||
         config.adjust_lr_fn;
}

}  // namespace

FusedOptions::FusedOptions(Algorithm which)
    : algorithm(which),
      hyper{.lr = 1e-3,
            .beta1 = 0.9,
            .beta2 = 0.999,
            .eps = which == Algorithm::kLamb ? 1e-6 : 1e-8,
            .weight_decay = which == Algorithm::kAdam ? 0 : 0.01,
            .momentum = 0.95},
      max_grad_norm(which == Algorithm::kLamb ? 1 : HUGE_VAL) {}

FusedOptions FusedOptions::with(const OptimizerConfig& config, const char* call) const {
  require(algorithm == Algorithm::kLamb ||
              !(config.max_grad_norm || config.grad_averaging || config.use_nvlamb),
          call, ": max_grad_norm, grad_averaging and use_nvlamb are LAMB's options; to clip with ",
          "Adam, set AMPOptions::max_norm");
  require(algorithm == Algorithm::kMuon || !(config.use_muon == true || sets_muon_options(config)),
          call,
          ": use_muon, momentum, nesterov, ns_steps, ns_coefficients and adjust_lr_fn are Muon's "
          "options; choose the optimizer \"muon\"");
  require(algorithm != Algorithm::kLamb || config.compact_state != true, call,
          ": compact_state is an option of Adam, not of LAMB");
  FusedOptions result = *this;
  kernels::Hyper& to = result.hyper;
  result.use_muon = config.use_muon.value_or(use_muon);
  if (result.use_muon != use_muon) {
    if (!eps_given_) to.eps = result.use_muon ? 1e-7 : 1e-8;
    if (!decay_given_) to.weight_decay = result.use_muon ? 0.1 : 0.01;
  }
  result.eps_given_ = eps_given_ || config.eps;
  result.decay_given_ = decay_given_ || config.weight_decay;
  to.lr = config.lr.value_or(to.lr);
  if (config.betas) std::tie(to.beta1, to.beta2) = *config.betas;
  to.eps = config.eps.value_or(to.eps);
  to.weight_decay = config.weight_decay.value_or(to.weight_decay);
  to.bias_correction = config.bias_correction.value_or(to.bias_correction);
  to.adamw_mode = config.adamw_mode.value_or(to.adamw_mode);
  to.grad_averaging = config.grad_averaging.value_or(to.grad_averaging);
  to.use_nvlamb = config.use_nvlamb.value_or(to.use_nvlamb);
  result.max_grad_norm = config.max_grad_norm.value_or(max_grad_norm);
  result.compact_state = config.compact_state.value_or(compact_state);
  to.momentum = config.momentum.value_or(to.momentum);
  to.nesterov = config.nesterov.value_or(to.nesterov);
  result.ns_steps = config.ns_steps.value_or(ns_steps);
  result.ns_coefficients = config.ns_coefficients.value_or(ns_coefficients);
  if (config.adjust_lr_fn) result.match_rms_adamw = config.adjust_lr_fn == AdjustLr::kMatchRmsAdamW;
  result.check(call);
  return result;
}

FusedOptions FusedOptions::for_group(const OptimizerConfig& config, const char* call) const {
  FusedOptions result = with(config, call);
  require(result.max_grad_norm == max_grad_norm, call, ": a group has max_grad_norm ",
          result.max_grad_norm, " and the optimizer ", max_grad_norm,
          "; all groups are clipped together, so set it on the optimizer");
  require(result.use_muon || !sets_muon_options(config), call,
          ": a group sets Muon's options, but not use_muon; set it, or leave them unset");
  require(!result.use_muon || !(config.betas || config.bias_correction || config.adamw_mode ||
                                config.compact_state == true),
          call,
          ": a group with use_muon sets betas, bias_correction, adamw_mode or compact_state, which "
          "are for AdamW's groups; leave them unset");
  return result;
}

void FusedOptions::check(const char* call) const {
  const auto not_negative = [&](const char* name, double value) {
    require(std::isfinite(value) && value >= 0, call, ": ", name, " is ", value,
            "; it must be finite and at least 0");
  };
  not_negative("lr", hyper.lr);
  not_negative("eps", hyper.eps);
  not_negative("weight_decay", hyper.weight_decay);
  for (const double beta : {hyper.beta1, hyper.beta2}) {
    require(beta >= 0 && beta < 1, call, ": one of the betas is ", beta,
            "; each must be at least 0 and below 1");
  }
  require(max_grad_norm > 0, call, ": max_grad_norm is ", max_grad_norm,
          "; it must be above 0, or infinity for no clipping");
  if (algorithm != Algorithm::kMuon) return;
  require(hyper.momentum >= 0 && hyper.momentum < 1, call, ": momentum is ", hyper.momentum,
          "; it must be at least 0 and below 1");
  require(ns_steps >= 0 && ns_steps < 100, call, ": ns_steps is ", ns_steps,
          "; it must be from 0 to 99");
  for (const double coefficient : ns_coefficients) {
    require(std::isfinite(coefficient), call, ": one of the ns_coefficients is ", coefficient,
            "; each must be finite");
  }
}

OptimizerConfig FusedOptions::config() const {
  OptimizerConfig config{.lr = hyper.lr, .eps = hyper.eps, .weight_decay = hyper.weight_decay};
  if (algorithm == Algorithm::kMuon) config.use_muon = use_muon;
  if (use_muon) {
    config.momentum = hyper.momentum;
    config.nesterov = hyper.nesterov;
    config.ns_steps = ns_steps;
    config.ns_coefficients = ns_coefficients;
    config.adjust_lr_fn = match_rms_adamw ? AdjustLr::kMatchRmsAdamW : AdjustLr::kOriginal;
    return config;
  }
  config.betas = {hyper.beta1, hyper.beta2};
  config.bias_correction = hyper.bias_correction;
  config.adamw_mode = hyper.adamw_mode;
  if (algorithm == Algorithm::kLamb) {
    config.max_grad_norm = max_grad_norm;
    config.grad_averaging = hyper.grad_averaging;
    config.use_nvlamb = hyper.use_nvlamb;
  } else {
    config.compact_state = compact_state;
  }
  return config;
}

kernels::Method FusedOptions::method_for(const at::Tensor& parameter, const char* call) const {
  if (use_muon) {
    require(parameter.dim() == 2, call, ": a group with use_muon has a parameter of shape ",
            parameter.sizes(), "; Muon takes matrices only, so put it in a group without use_muon");
    return kernels::Method::kMuon;
  }
  return compact_state && parameter.scalar_type() != at::kDouble ? kernels::Method::kCompactAdam
                                                                 : kernels::Method::kAdam;
}

const FusedOptions& fused_options(const torch::optim::OptimizerParamGroup& group,
                                  const char* call) {
  const auto* options =
      group.has_options() ? dynamic_cast<const FusedOptions*>(&group.options()) : nullptr;
  if (options == nullptr) {
    throw std::invalid_argument(
        c10::str(call, ": a group of a fused optimizer has another optimizer's options; add ",
                 "groups with ampengine::add_param_group"));
  }
  return *options;
}

}  // namespace ampengine::detail
