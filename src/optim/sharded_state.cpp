// `ParamStore` with `DataParallelOptions::shard_state`.
#include <algorithm>

#include "distributed/placement.h"
#include "optim/gather_for_update.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/param_groups.h"
#include "optim/param_state.h"
#include "optim/param_store.h"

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
      if (const Shard* shard = distributed::shard_of(parameter)) owner = shard->sharding.owner;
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
  Shard* shard = distributed::shard_of(parameter);
  if (shard == nullptr || shard->sharding != sharding) {
    distributed::set_shard(parameter, std::make_shared<Shard>(Shard{sharding, view}));
    shard = distributed::shard_of(parameter);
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

void ParamStore::start_sharding(const char* call) {
  // An earlier optimizer may have cut a master in another way, as Muon does.
  const std::vector<std::optional<int>> owners = deal_out(*optimizer_, call);
  for (std::size_t i = 0; i < params_.size(); ++i) {
    const Shard* old = distributed::shard_of(weights_[i]);
    if (old != nullptr && old->sharding.owner != owners[i]) unshard({params_[i].get()}, call);
  }
  bind_shards(call);
  sharded_ = true;
}

void ParamStore::bind_shards(const char* call) {
  const c10::NoGradGuard no_grad;
  require_shardable(*optimizer_, call);
  require_separate(weights_, call);
  const std::vector<std::optional<int>> owners = deal_out(*optimizer_, call);
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    const at::Tensor& weight = weights_[i];
    const Sharding sharding(weight, shard_ranks(), owners[i]);
    const FusedParamState* state = fused_state_of(*optimizer_, weight);
    require<std::logic_error>(
        state == nullptr ||
            (state->sharding ? state->sharding == sharding : state->fits(weight, state->rule)),
        call, ": parameter ", i,
        " has changed its shape or memory format, which shard_state cannot "
        "follow; use keep_rows or append_rows, or erase its entry in state()");
    const Shard* old = distributed::shard_of(weight);
    require<std::logic_error>(old == nullptr || old->sharding.owner == sharding.owner, call,
                              ": parameter ", i,
                              " is sharded in another way by a later optimizer, as only one of "
                              "them is Muon for it; let one optimizer train it");
    bind_shard(weight, sharding);
  }
}

void ParamStore::shard(const char* call) {
  refresh(call);
  if (!sharded_) return;
  bind_shards(call);
  const c10::NoGradGuard no_grad;
  for (const auto& param : params_) {
    const Sharding& sharding = distributed::shard_of(param->weight)->sharding;
    FusedParamState* state = fused_state_of(*optimizer_, param->weight);
    if (state != nullptr && !state->sharding) state->shard(sharding, param->weight.tensor_data());
    param->shard(sharding);
  }
}

void ParamStore::make_whole(const char* call) {
  std::vector<Param*> cut;
  for (const auto& param : params_) {
    if (distributed::shard_of(param->weight) != nullptr) cut.push_back(param.get());
  }
  if (!cut.empty()) unshard(cut, call);
}

void ParamStore::unshard(const std::vector<Param*>& some, const char* call) const {
  const c10::NoGradGuard no_grad;
  shard_ranks().meet(call, " to gather sharded state");
  for (Param* param : some) {
    if (FusedParamState* state = fused_state_of(*optimizer_, param->weight))
      state->unshard(shard_ranks(), call);
    param->unshard(shard_ranks(), call);
  }
}

bool ParamStore::has_sharded_state() const {
  return std::ranges::any_of(weights_, [&](const at::Tensor& weight) {
    const FusedParamState* state = fused_state_of(*optimizer_, weight);
    return state != nullptr && state->sharding;
  });
}

}  // namespace ampengine::detail
