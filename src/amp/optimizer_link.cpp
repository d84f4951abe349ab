#include "amp/optimizer_link.h"

#include <algorithm>
#include <map>
#include <optional>

#include "hooks/leaves.h"
#include "hooks/write_watch.h"
#include "optim/joined.h"
#include "optim/param_groups.h"

namespace ampengine::detail {
namespace {

struct OptimizerLink {
  std::weak_ptr<AMPOptimizerImpl*> wrapper = {};
  StateDict waiting = {};
  // These two tell whether the optimizer is still as the load left it.
  std::optional<VersionWatch> weight = std::nullopt;
  std::size_t states = 0;
};

std::size_t states_of(const torch::optim::Optimizer& optimizer) {
  std::size_t count = 0;
  for (const torch::optim::Optimizer* member : members_of(optimizer))
    count += member->state().size();
  return count;
}

/// An optimizer has no place for it, so it is attached to the first parameter. Null without one.
OptimizerLink* link_of(const torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty() && group.params().front().defined())
      return &attach<std::map<const void*, OptimizerLink>>(group.params().front())[&optimizer];
  }
  return nullptr;
}

}  // namespace

StateDict link_wrapper(const torch::optim::Optimizer& optimizer,
                       std::weak_ptr<AMPOptimizerImpl*> wrapper) {
  OptimizerLink* link = link_of(optimizer);
  if (link == nullptr) return {};
  OptimizerLink before = std::exchange(*link, {.wrapper = std::move(wrapper)});
  const bool is_current =
      before.weight && !before.weight->written() && before.states == states_of(optimizer);
  return is_current ? std::move(before.waiting) : StateDict();
}

AMPOptimizerImpl* wrapper_of(const torch::optim::Optimizer& optimizer) {
  const OptimizerLink* link = link_of(optimizer);
  const auto wrapper = link != nullptr ? link->wrapper.lock() : nullptr;
  return wrapper ? *wrapper : nullptr;
}

void keep_for_wrapper(const torch::optim::Optimizer& optimizer, StateDict state) {
  const std::vector<at::Tensor> weights = all_parameters(optimizer);
  if (weights.empty()) return;
  const auto trained = std::ranges::find_if(weights, &at::Tensor::requires_grad);
  OptimizerLink& link = *link_of(optimizer);
  link.waiting = std::move(state);
  link.weight.emplace(trained != weights.end() ? *trained : weights.front());
  link.states = states_of(optimizer);
}

}  // namespace ampengine::detail
