// The fields of each known optimizer's options and state, listed once for saving and for loading.
// A visitor takes `visit(name, field)`, and `visit.optional(name, tensor)` for a tensor that only
// some options create. `FusedParamState` saves itself.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <concepts>
#include <typeinfo>

#include "optim/group_options.h"
#include "optim/param_state.h"

namespace ampengine::detail {

template <class T, class... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

void fields(auto& visit, FusedOptions& options) {
  options.fields([&]<class T>(const char* name, T& value, const kernels::Range& range) {
    if constexpr (std::is_same_v<T, double>) {
      if (range.least < 0) return visit.with_sign(name, value);
    }
    visit(name, value);
  });
}

void fields(auto& visit,
            OneOf<torch::optim::AdamOptions, torch::optim::AdamWOptions> auto& options) {
  visit("lr", options.lr());
  visit("beta1", std::get<0>(options.betas()));
  visit("beta2", std::get<1>(options.betas()));
  visit("eps", options.eps());
  visit("weight_decay", options.weight_decay());
  visit("amsgrad", options.amsgrad());
}

void fields(auto& visit,
            OneOf<torch::optim::AdamParamState, torch::optim::AdamWParamState> auto& state) {
  visit("step", state.step());
  visit("exp_avg", state.exp_avg());
  visit("exp_avg_sq", state.exp_avg_sq());
  visit.optional("max_exp_avg_sq", state.max_exp_avg_sq());
}

void fields(auto& visit, torch::optim::SGDOptions& options) {
  visit("lr", options.lr());
  visit("momentum", options.momentum());
  visit("dampening", options.dampening());
  visit("weight_decay", options.weight_decay());
  visit("nesterov", options.nesterov());
}

void fields(auto& visit, torch::optim::SGDParamState& state) {
  visit("momentum_buffer", state.momentum_buffer());
}

void fields(auto& visit, torch::optim::RMSpropOptions& options) {
  visit("lr", options.lr());
  visit("alpha", options.alpha());
  visit("eps", options.eps());
  visit("weight_decay", options.weight_decay());
  visit("momentum", options.momentum());
  visit("centered", options.centered());
}

void fields(auto& visit, torch::optim::RMSpropParamState& state) {
  visit("step", state.step());
  visit("square_avg", state.square_avg());
  visit.optional("momentum_buffer", state.momentum_buffer());
  visit.optional("grad_avg", state.grad_avg());
}

void fields(auto& visit, torch::optim::AdagradOptions& options) {
  visit("lr", options.lr());
  visit("lr_decay", options.lr_decay());
  visit("weight_decay", options.weight_decay());
  visit("initial_accumulator_value", options.initial_accumulator_value());
  visit("eps", options.eps());
}

void fields(auto& visit, torch::optim::AdagradParamState& state) {
  visit("step", state.step());
  visit("sum", state.sum());
}

template <class Options>
const Options& options_of(const torch::optim::OptimizerParamGroup& group, const char* call) {
  if constexpr (std::is_same_v<Options, FusedOptions>) {
    return fused_options(group, call);
  } else {
    return dynamic_cast<const Options&>(group.options());
  }
}

/// Calls `use.operator()<Options, State>()` and returns true, if the optimizer's fields are known.
/// A class derived from a stock optimizer may have more of them, so it does not count.
bool with_known_types(const torch::optim::Optimizer& optimizer, auto use) {
  namespace optim = torch::optim;
  const std::type_info& type = typeid(optimizer);
  if (is_fused(optimizer)) {
    use.template operator()<FusedOptions, FusedParamState>();
  } else if (type == typeid(optim::Adam)) {
    use.template operator()<optim::AdamOptions, optim::AdamParamState>();
  } else if (type == typeid(optim::AdamW)) {
    use.template operator()<optim::AdamWOptions, optim::AdamWParamState>();
  } else if (type == typeid(optim::SGD)) {
    use.template operator()<optim::SGDOptions, optim::SGDParamState>();
  } else if (type == typeid(optim::RMSprop)) {
    use.template operator()<optim::RMSpropOptions, optim::RMSpropParamState>();
  } else if (type == typeid(optim::Adagrad)) {
    use.template operator()<optim::AdagradOptions, optim::AdagradParamState>();
  } else {
    return false;
  }
  return true;
}

}  // namespace ampengine::detail
