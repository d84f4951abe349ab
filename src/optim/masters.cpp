#include "optim/masters.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "hooks/gradient_hooks.h"
#include "optim/compact_state.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

/// The parameter's values as a dense tensor outside autograd.
at::Tensor dense_weight(const at::Tensor& parameter) { return as_plain(parameter.tensor_data()); }

/// Gives `master` the weight's value wherever it does not round to that.
at::Tensor with_writes(at::Tensor master, const at::Tensor& weight) {
  for_each_slice(weight.numel(), [&](const Slice& slice) {
    const at::Tensor own = slice(master);
    own.copy_(at::where(own.to(weight.scalar_type()).eq(slice(weight)), own, slice(weight)));
  });
  return master;
}

}  // namespace

void widen_gradients(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& grad = parameter.grad();
    if (grad.defined() && is_narrow(grad)) parameter.mutable_grad() = grad.detach().to(at::kFloat);
  }
}

void narrow_gradients(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& grad = parameter.grad();
    if (grad.defined() && is_narrow(parameter) && grad.dtype() != parameter.dtype()) {
      parameter.mutable_grad() = grad.detach().to(parameter.scalar_type());
    }
  }
}

Masters::Masters(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad() && parameter.scalar_type() == at::kFloat) {
      pair_for(parameter) = {.master = parameter.variable_data()};
    } else if (were_kept_for(parameter)) {
      const auto shard = distributed::shard_of(parameter);
      pair_for(shard && were_kept_for(shard->values) ? shard->values : parameter);
    }
  }
}

bool Masters::were_kept_for(const at::Tensor& parameter) {
  if (const auto shard = distributed::shard_of(parameter); shard && were_kept_for(shard->values))
    return is_narrow(parameter);
  const auto pair = std::static_pointer_cast<Pair>(attachment_of(parameter, Attachment::kMaster));
  return is_narrow(parameter) && pair && (pair->master.defined() || pair->remainder.defined());
}

Masters::Pair& Masters::pair_for(const at::Tensor& parameter) {
  Entry& entry = pairs_[parameter.unsafeGetTensorImpl()];
  if (entry.pair) return *entry.pair;
  entry = {.parameter = parameter,
           .pair = std::static_pointer_cast<Pair>(attachment_of(parameter, Attachment::kMaster))};
  if (!entry.pair) attach(parameter, Attachment::kMaster, entry.pair = std::make_shared<Pair>());
  return *entry.pair;
}

void Masters::settle(const torch::optim::Optimizer& optimizer, bool sharded) {
  if (!updates_in_one_pass(optimizer)) return;
  for (const auto& group : optimizer.param_groups()) {
    const FusedOptions& options = fused_options(group, "step");
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor held = sharded ? distributed::shard_of(parameter)->values : parameter;
      if (!has(held) || held.scalar_type() != at::kBFloat16) continue;
      if (takes_remainder(options.rule_for(parameter, "step"), at::kBFloat16)) {
        remainder(held, dense_weight(held));
      } else {
        stored(held, dense_weight(held));
      }
    }
  }
}

void Masters::move(const at::Tensor& from, const at::Tensor& to,
                   const std::function<at::Tensor(const at::Tensor&)>& convert) {
  if (!has(from) || !is_narrow(from)) return;
  const Pair& pair = pair_for(from);
  if (const at::Tensor codes = present_remainder(from); codes.defined()) {
    pair_for(to) = {.remainder = convert(codes)};
  } else if (pair.master.defined() && pair.master.sizes() == from.sizes()) {
    pair_for(to) = {.master = convert(pair.master)};
  }
  forget(from);
}

void Masters::forget(const at::Tensor& parameter) {
  if (const auto entry = pairs_.extract(parameter.unsafeGetTensorImpl())) *entry.mapped().pair = {};
}

at::Tensor Masters::present_remainder(const at::Tensor& parameter) const {
  const auto found = pairs_.find(parameter.unsafeGetTensorImpl());
  if (found == pairs_.end() || parameter.scalar_type() != at::kBFloat16) return {};
  const at::Tensor& codes = found->second.pair->remainder;
  return codes.defined() && codes.sizes() == parameter.sizes() ? codes : at::Tensor();
}

at::Tensor Masters::present_master(const at::Tensor& parameter) const {
  const auto found = pairs_.find(parameter.unsafeGetTensorImpl());
  if (found == pairs_.end() || found->second.pair->remainder.defined()) return {};
  return found->second.pair->master;
}

at::Tensor Masters::remainder(const at::Tensor& parameter, const at::Tensor& model) {
  at::Tensor codes = present_remainder(parameter);
  if (!codes.defined()) {
    const at::Tensor master = current(parameter);
    codes = master.defined() ? remainder_of(master) : at::zeros_like(model, at::kChar);
  }
  codes = laid_out_like(model, codes, at::kChar);
  pair_for(parameter) = {.remainder = codes};
  return codes;
}

at::Tensor Masters::stored(const at::Tensor& parameter, const at::Tensor& model) {
  if (!is_narrow(parameter)) {
    forget(parameter);
    return {};
  }
  Pair& pair = pair_for(parameter);
  const bool fits = pair.master.defined() && pair.master.sizes() == parameter.sizes();
  if (const at::Tensor codes = present_remainder(parameter); codes.defined()) {
    const at::Tensor joined = join_remainder(dense_weight(parameter), codes);
    pair = {.master = fits ? pair.master.copy_(joined) : joined};
  } else if (!fits) {
    pair = {.master = parameter.tensor_data()};
  }
  pair.master = laid_out_like(model, pair.master, at::kFloat);
  return pair.master;
}

at::Tensor Masters::current(const at::Tensor& parameter) {
  if (!is_narrow(parameter) || !has(parameter)) return {};
  const at::Tensor weight = dense_weight(parameter);
  return with_writes(stored(parameter, weight), weight);
}

at::Tensor Masters::exact_values(const at::Tensor& parameter, bool may_wait) {
  if (const at::Tensor codes = present_remainder(parameter); codes.defined())
    return join_remainder(dense_weight(parameter), codes);
  if (!is_narrow(parameter) || !has(parameter)) return parameter.tensor_data();
  const at::Tensor weight = dense_weight(parameter);
  const at::Tensor master = stored(parameter, weight);
  bool valid = may_wait || weight.is_cpu();
  for_each_slice(weight.numel(), [&](const Slice& slice) {
    valid = valid && slice(master).to(weight.scalar_type()).equal(slice(weight));
  });
  return valid ? master : with_writes(master.clone(), weight);
}

Commit Masters::prepare_rows(const at::Tensor& parameter, const RowChange& change) {
  if (!has(parameter) && !(is_narrow(parameter) && parameter.requires_grad())) return [] {};
  Pair next;
  if (const at::Tensor codes = present_remainder(parameter); codes.defined()) {
    next.remainder = change.of(
        codes, change.added.defined() ? remainder_of(dense_weight(change.added)) : at::Tensor());
  } else if (is_narrow(parameter)) {
    next.master = change.of(exact_values(parameter).to(at::kFloat), change.added);
  }
  return [this, parameter, next] { pair_for(parameter) = next; };
}

void Masters::reserve(const at::Tensor& parameter) {
  if (is_narrow(parameter) && !present_remainder(parameter).defined())
    stored(parameter, dense_weight(parameter));
}

void Masters::assign(const at::Tensor& parameter, const at::Tensor& values) {
  if (const at::Tensor codes = present_remainder(parameter); codes.defined()) {
    codes.copy_(remainder_of(as_plain(values.detach())));
  } else if (is_narrow(parameter)) {
    stored(parameter, dense_weight(parameter)).copy_(values.detach());
  }
}

void Masters::assign_remainder(const at::Tensor& parameter, const at::Tensor& codes) {
  if (parameter.scalar_type() != at::kBFloat16) return;
  Pair& pair = pair_for(parameter);
  if (!present_remainder(parameter).defined())
    pair.remainder = at::empty_like(dense_weight(parameter), at::kChar);
  pair.remainder.copy_(codes);
}

MastersInPlace::MastersInPlace(Masters* masters, torch::optim::Optimizer& optimizer)
    : masters_(masters), optimizer_(&optimizer) {}

// Parameters still hold their masters here only if the optimizer threw. Its writes are dropped.
MastersInPlace::~MastersInPlace() {
  for (const auto& [parameter, weight] : weights_) parameter.set_data(weight);
}

void MastersInPlace::enter() {
  if (masters_ == nullptr) return;
  for (const at::Tensor& parameter : all_parameters(*optimizer_)) {
    if (!parameter.requires_grad() && !parameter.grad().defined()) continue;
    at::Tensor master = masters_->current(parameter);
    if (!master.defined()) master = masters_->stored(parameter, dense_weight(parameter));
    if (!master.defined()) continue;
    widen_state(*optimizer_, parameter);
    weights_.emplace_back(parameter, parameter.tensor_data());
    parameter.set_data(master);
  }
}

void MastersInPlace::leave() {
  for (; !weights_.empty(); weights_.pop_back()) {
    const auto& [parameter, weight] = weights_.back();
    const at::Tensor master = parameter.variable_data();
    weight.copy_(master);
    parameter.set_data(weight);
    // An optimizer may have given the parameter new memory. If not, this copies nothing.
    if (!master.is_alias_of(masters_->stored(parameter, master)))
      masters_->assign(parameter, master);
  }
}

}  // namespace ampengine::detail
