#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "ampengine/optim/config.h"
#include "ampengine/optim/optimizer_ref.h"

namespace ampengine {

/// Makes a fused optimizer. `name` is its class without "Fused", in any letter case, or "adamw".
std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<ParamGroup>& groups,
                                                       double lr, OptimizerConfig config = {});
std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<at::Tensor>& parameters,
                                                       double lr, OptimizerConfig config = {});

/// For a `torch::jit::Module`'s `parameters()`.
template <class Slots>
  requires std::same_as<typename Slots::value_type, at::Tensor> &&
           (!std::convertible_to<Slots, std::vector<at::Tensor>>)
std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const Slots& parameters, double lr,
                                                       OptimizerConfig config = {}) {
  std::vector<at::Tensor> list;
  for (const at::Tensor& parameter : parameters) list.push_back(parameter);
  return get_optimizer(name, list, lr, std::move(config));
}

namespace detail {
std::shared_ptr<torch::optim::Optimizer> join(const std::vector<OptimizerRef>& optimizers);
}

/// One optimizer that has the groups of all these, in order, and steps them all. Wrapped, they have
/// one loss scale, one gradient norm and one skip. Each is a fused optimizer or LibTorch's SGD,
/// Adam, AdamW, RMSprop or Adagrad, by `shared_ptr` or by a reference that outlives the result.
template <class... Optimizers>
std::shared_ptr<torch::optim::Optimizer> join_optimizers(Optimizers&&... optimizers) {
  return detail::join({detail::OptimizerRef(std::forward<Optimizers>(optimizers))...});
}

/// Adds a group to a fused or a stock optimizer, given by reference or by `shared_ptr`. Unlike
/// LibTorch's own method, it keeps every option that the group sets, a decay of 0 included.
void add_param_group(const detail::OptimizerRef& optimizer, const ParamGroup& group);

}  // namespace ampengine
