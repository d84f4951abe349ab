#include "optim/fused_state.h"

#include <cmath>

#include "diagnostics/require.h"

namespace ampengine::detail {

FusedOptions::FusedOptions(Algorithm which)
    : algorithm(which),
      hyper{.lr = 1e-3,
            .beta1 = 0.9,
            .beta2 = 0.999,
            .eps = which == Algorithm::kLamb ? 1e-6 : 1e-8,
            .weight_decay = which == Algorithm::kLamb ? 0.01 : 0},
      max_grad_norm(which == Algorithm::kLamb ? 1 : HUGE_VAL) {}

FusedOptions FusedOptions::with(const OptimizerConfig& config, const char* call) const {
  require(algorithm == Algorithm::kLamb ||
              !(config.max_grad_norm || config.grad_averaging || config.use_nvlamb),
          call, ": max_grad_norm, grad_averaging and use_nvlamb are LAMB's options; to clip with ",
          "Adam, set AMPOptions::max_norm");
  FusedOptions result = *this;
  kernels::Hyper& to = result.hyper;
  to.lr = config.lr.value_or(to.lr);
  if (config.betas) std::tie(to.beta1, to.beta2) = *config.betas;
  to.eps = config.eps.value_or(to.eps);
  to.weight_decay = config.weight_decay.value_or(to.weight_decay);
  to.bias_correction = config.bias_correction.value_or(to.bias_correction);
  to.adamw_mode = config.adamw_mode.value_or(to.adamw_mode);
  to.grad_averaging = config.grad_averaging.value_or(to.grad_averaging);
  to.use_nvlamb = config.use_nvlamb.value_or(to.use_nvlamb);
  result.max_grad_norm = config.max_grad_norm.value_or(max_grad_norm);
  result.check(call);
  return result;
}

FusedOptions FusedOptions::for_group(const OptimizerConfig& config, const char* call) const {
  FusedOptions result = with(config, call);
  require(result.max_grad_norm == max_grad_norm, call, ": a group has max_grad_norm ",
          result.max_grad_norm, " and the optimizer ", max_grad_norm,
          "; all groups are clipped together, so set it on the optimizer");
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
