#include "optim/param_store.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_map>

#include "optim/compact_state.h"
#include "optim/gather_for_update.h"
#include "optim/joined.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"

namespace ampengine::detail {

ParamStore::ParamStore(torch::optim::Optimizer& optimizer, bool makes_masters, const char* call)
    : optimizer_(&optimizer), makes_masters_(makes_masters || is_fused(optimizer)) {
  refresh(call);
}

void ParamStore::refresh(const char* call) {
  sync_groups(*optimizer_);
  std::size_t count = 0;
  bool same = true;
  for (const auto& group : optimizer_->param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      same = same && count < weights_.size() && weight.is_same(weights_[count]);
      ++count;
    }
  }
  if (same && count == weights_.size()) return;
  list_once(*optimizer_, call);
  std::unordered_map<const void*, std::unique_ptr<Param>> known;
  for (auto& param : std::exchange(params_, {}))
    known[param->weight.unsafeGetTensorImpl()] = std::move(param);
  weights_ = all_parameters(*optimizer_);
  for (const at::Tensor& weight : weights_) {
    std::unique_ptr<Param>& param = known[weight.unsafeGetTensorImpl()];
    params_.push_back(param ? std::move(param) : std::make_unique<Param>(*this, weight));
  }
}

void ParamStore::settle(const char* call) {
  shard(call);
  if (!updates_in_one_pass(*optimizer_)) return;
  for (const FusedGroup& group : fused_groups(*optimizer_, call, /*checked=*/false)) {
    for (std::size_t i = group.begin; i < group.end; ++i) {
      Param& param = *params_[i];
      if (param.weight.scalar_type() != at::kBFloat16 || !param.record.master.exists()) continue;
      if (group.options->rule_for(param.weight, call) == kCompactAdam) {
        param.master().as_remainder(param.dense());
      } else {
        param.master().as_fp32(param.dense());
      }
    }
  }
}

void ParamStore::change_rows(const at::Tensor& weight, const RowChange& change, const char* call) {
  const c10::NoGradGuard no_grad;
  // All shards move when rows do. Should the rest throw, the next step cuts the state again.
  shard(call);
  Param& param =
      **std::ranges::find_if(params_, [&](auto& p) { return p->weight.is_same(weight); });
  if (sharded_) unshard({&param}, call);
  const Commit change_weight = prepare_rows(*optimizer_, weight, change, call);
  Master master;
  if (param.master().has_remainder(weight)) {
    const at::Tensor added =
        change.added.defined() ? remainder_of(as_plain(change.added)) : at::Tensor();
    master.remainder = change.of(param.master().remainder, added);
  } else if (param.uses_master() && (weight.requires_grad() || param.master().exists())) {
    master.values = change.of(param.exact().to(at::kFloat), change.added);
  }
  const at::Tensor average = param.average.defined() && param.average.sizes() == weight.sizes()
                                 ? change.of(param.average, change.added)
                                 : at::Tensor();

  change_weight();
  param.master() = master;
  for (Param* each : param.record.params) each->average = each == &param ? average : at::Tensor();
  shard(call);
}

StateDict ParamStore::state(Copy copy, const char* call) {
  require_own_weights(call);
  shard(call);
  StateDict state = optimizer_state(*optimizer_, copy);
  if (average_decay_) state.scalars["average_decay"] = *average_decay_;
  for (std::size_t i = 0; i < params_.size(); ++i) {
    const Param& param = *params_[i];
    const auto add = [&](const char* kind, const at::Tensor& values) {
      state.tensors[joined(kind, i)] =
          param.sharding ? distributed::make_stub({.sharding = *param.sharding, .values = values})
                         : saved_form(values, copy);
    };
    if (param.has_average()) add("average.", param.average);
    Master& master = param.record.master;
    if (!is_narrow(param.weight) || !master.exists() || master.sharding != param.sharding) continue;
    if (master.has_remainder(param.held())) {
      add("remainder.", master.remainder);
    } else {
      add("master.", master.exact(param.dense(), /*may_wait=*/true));
    }
  }
  return state;
}

Commit ParamStore::prepare_load(StateReader& from, bool with_masters) {
  require_own_weights(from.call());
  refresh(from.call());
  std::vector<Commit> load_masters;
  for (std::size_t i = 0; i < params_.size(); ++i) {
    Param* param = params_[i].get();
    const bool is_master = from.has_tensor(joined("master.", i));
    if (!is_master && !from.has_tensor(joined("remainder.", i))) continue;
    const at::Tensor saved =
        is_master ? from.tensor_for(joined("master.", i), param->weight)
                  : from.exactly(joined("remainder.", i), at::kChar, param->weight.sizes());
    if (!is_narrow(param->weight)) continue;
    load_masters.emplace_back([=] {
      (param->master().*(is_master ? &Master::assign : &Master::assign_remainder))(
          param->dense(), param->held_part(saved));
    });
  }
  for (std::size_t group = 0; sharded_ && group < optimizer_->param_groups().size(); ++group) {
    const std::string name = joined("param_groups.", group, ".max_grad_norm");
    require(members_of(*optimizer_).front() == optimizer_ || !from.has_scalar(name) ||
                std::isinf(from.scalar(name)),
            from.call(),
            ": the state is of a joined LAMB that clips by itself, which shard_state cannot serve");
  }
  const Commit load_average = prepare_average_load(from);
  const Commit load_optimizer = prepare_optimizer_load(
      *optimizer_, from, makes_masters_ || with_masters || !load_masters.empty());
  return [=, this, call = from.call()] {
    load_optimizer();
    settle(call);
    load_average();
    for (const Commit& load : load_masters) load();
  };
}

}  // namespace ampengine::detail
