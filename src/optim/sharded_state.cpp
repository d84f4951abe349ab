#include "optim/sharded_state.h"

#include <algorithm>

#include "distributed/placement.h"
#include "optim/gather_for_update.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/param_groups.h"
#include "optim/param_state.h"

namespace ampengine::detail {
namespace {

using distributed::Shard;
using distributed::Sharding;

distributed::Group& shard_ranks() { return distributed::World::get().group(ParallelMode::DATA); }

/// Null if it has none.
FusedParamState* fused_state_of(const torch::optim::Optimizer& optimizer,
                                const at::Tensor& parameter) {
  for (torch::optim::Optimizer* member : members_of(optimizer)) {
    const auto found = member->state().find(parameter.unsafeGetTensorImpl());
    if (found != member->state().end()) return dynamic_cast<FusedParamState*>(found->second.get());
  }
  return nullptr;
}

/// Muon orthogonalises whole matrices, so each has one owner: the one that it had, or else the rank
/// that has the least so far. Neighbours get different ones, so that all ranks receive at once.
std::vector<std::optional<int>> deal_out(const torch::optim::Optimizer& optimizer,
                                         const char* call) {
  std::vector<std::optional<int>> owners;
  std::vector<std::int64_t> loads(shard_ranks().ranks().size());
  std::vector<std::pair<std::size_t, std::int64_t>> waiting;
  for (const auto& group : optimizer.param_groups()) {
    const bool whole = fused_options(group, call).use_muon();
    for (const at::Tensor& parameter : group.params()) {
      std::optional<int>& owner = owners.emplace_back();
      if (!whole) continue;
      const FusedParamState* state = fused_state_of(optimizer, parameter);
      if (const auto shard = distributed::shard_of(parameter)) owner = shard->sharding.owner;
      if (state != nullptr && state->sharding) owner = state->sharding->owner;
      const std::int64_t load = parameter.requires_grad() ? parameter.numel() : 0;
      if (owner) {
        loads[static_cast<std::size_t>(*owner)] += load;
      } else {
        waiting.emplace_back(owners.size() - 1, load);
      }
    }
  }
  std::ranges::stable_sort(waiting, std::greater(), [](const auto& item) { return item.second; });
  for (const auto& [index, load] : waiting) {
    const auto least = std::ranges::min_element(loads);
    *least += load;
    owners[index] = static_cast<int>(least - loads.begin());
  }
  return owners;
}

/// A `Shard`'s tensor stays the same one for as long as the sharding does.
void bind_shard(const at::Tensor& parameter, const Sharding& sharding) {
  const at::Tensor view = sharding.own(parameter.variable_data()).variable_data();
  std::shared_ptr<Shard> shard = distributed::shard_of(parameter);
  if (!shard || shard->sharding != sharding) {
    shard = std::make_shared<Shard>(Shard{.sharding = sharding, .values = view});
    distributed::set_shard(parameter, shard);
  } else if (!shard->values.is_alias_of(view) || shard->values.dtype() != view.dtype() ||
             shard->values.storage_offset() != view.storage_offset()) {
    shard->values.set_data(view);
  }
  shard->values.requires_grad_(parameter.requires_grad());
}

}  // namespace

void require_shardable(const torch::optim::Optimizer& optimizer, const char* call) {
  for (const torch::optim::Optimizer* member : members_of(optimizer)) {
    require(is_fused(*member), call, ": shard_state needs a fused optimizer, but this is ",
            c10::demangle(typeid(*member).name()), "; use one of get_optimizer's");
  }
  require(updates_in_one_pass(optimizer), call,
          ": shard_state cannot serve a joined LAMB that clips by itself; set its max_grad_norm to "
          "infinity, and clip with the wrapper");
  for (const at::Tensor& parameter : all_parameters(optimizer)) {
    require(parameter.layout() == at::kStrided && is_plain(parameter), call,
            ": shard_state cannot cut a parameter of shape ", parameter.sizes(),
            ", which is sparse or a view with gaps; give it memory of its own with clone()");
    require(distributed::marks_of(parameter).experts == 1, call,
            ": shard_state cannot serve a parameter that is marked with mark_expert; give the "
            "experts an optimizer of their own");
  }
}

void ShardedState::take_over(const char* call) const {
  const std::vector<at::Tensor> parameters = all_parameters(optimizer);
  const std::vector<std::optional<int>> owners = deal_out(optimizer, call);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const std::shared_ptr<Shard> old = distributed::shard_of(parameters[i]);
    if (!old || old->sharding.owner == owners[i]) continue;
    std::optional<Masters> kept;
    if (Masters::were_kept_for(parameters[i])) kept.emplace(std::vector{parameters[i]});
    ShardedState{.optimizer = optimizer, .masters = kept ? &*kept : nullptr, .average = nullptr}
        .unshard({parameters[i]}, call);
  }
}

void ShardedState::bind(const char* call) const {
  const c10::NoGradGuard no_grad;
  list_once(optimizer, call);
  require_shardable(optimizer, call);
  const std::vector<at::Tensor> parameters = all_parameters(optimizer);
  require_separate(parameters, call);
  const std::vector<std::optional<int>> owners = deal_out(optimizer, call);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    const Sharding sharding(parameter, shard_ranks(), owners[i]);
    const FusedParamState* state = fused_state_of(optimizer, parameter);
    require<std::logic_error>(
        state == nullptr ||
            (state->sharding ? state->sharding == sharding : state->fits(parameter, state->rule)),
        call, ": parameter ", i,
        " has changed its shape or memory format, which shard_state cannot "
        "follow; use keep_rows or append_rows, or erase its entry in state()");
    const std::shared_ptr<Shard> old = distributed::shard_of(parameter);
    require<std::logic_error>(!old || old->sharding.owner == sharding.owner, call, ": parameter ",
                              i,
                              " is sharded in another way by a later optimizer, as only one of "
                              "them is Muon for it; let one optimizer train it");
    if (old && old->sharding != sharding) {  // they start again from the weight
      if (masters != nullptr) masters->forget(old->values);
      if (average != nullptr) average->set(old->values, {});
    }
    bind_shard(parameter, sharding);
  }
}

void ShardedState::shard(const char* call) const {
  bind(call);
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& parameter : all_parameters(optimizer)) {
    const std::shared_ptr<Shard> shard = distributed::shard_of(parameter);
    const Sharding& sharding = shard->sharding;
    const at::Tensor& held = shard->values;
    FusedParamState* state = fused_state_of(optimizer, parameter);
    const auto cut = [&](const at::Tensor& whole) { return sharding.own(whole).clone(); };
    if (state != nullptr && !state->sharding) state->shard(sharding, parameter.tensor_data());
    if (masters != nullptr) masters->move(parameter, held, cut);
    if (average != nullptr && average->of(parameter).defined()) {
      average->set(held, cut(average->of(parameter)));
      average->set(parameter, {});
    }
  }
}

void ShardedState::unshard(const std::vector<at::Tensor>& parameters, const char* call) const {
  const c10::NoGradGuard no_grad;
  shard_ranks().meet(call, " to gather sharded state");
  for (const at::Tensor& parameter : parameters) {
    if (FusedParamState* state = fused_state_of(optimizer, parameter))
      state->unshard(shard_ranks(), call);
    const std::shared_ptr<Shard> shard = distributed::shard_of(parameter);
    if (!shard) continue;
    const auto gather = [&](const at::Tensor& own) {
      return gathered({.sharding = shard->sharding, .values = own}, shard_ranks(), call)
          .to(own.device());
    };
    if (masters != nullptr) masters->move(shard->values, parameter, gather);
    if (average != nullptr && average->of(shard->values).defined()) {
      average->set(parameter, gather(average->of(shard->values)));
      average->set(shard->values, {});
    }
    distributed::set_shard(parameter, nullptr);
  }
}

bool ShardedState::has_sharded_state() const {
  return std::ranges::any_of(all_parameters(optimizer), [&](const at::Tensor& parameter) {
    const FusedParamState* state = fused_state_of(optimizer, parameter);
    return state != nullptr && state->sharding;
  });
}

}  // namespace ampengine::detail
