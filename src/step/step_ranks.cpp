// What a `Step` does with other ranks, beside averaging: one gradient norm, and sharded state.
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "distributed/placement.h"
#include "runtime/devices.h"
#include "step/step.h"

namespace ampengine::detail {

void Step::join_ranks(const LossScale& scale, std::shared_ptr<torch::nn::Module> model,
                      const char* call) {
  sharded_ = options_.data_parallel.shard_state;
  std::string shared =
      c10::str("accumulation_steps ", window_.length(), "\nloss scale ",
               static_cast<double>(scale.snapshot().state.scale), "\nmax_norm ",
               options_.max_norm.value_or(0), "\ndtype ", options_.dtype.value_or(at::kFloat));
  if (sharded_) {
    sharded_state().take_over(call);
    // The state is cut only once the ranks have agreed, so that an error leaves it whole.
    sharded_state().bind(call);
    shared += c10::str(
        "\nparameters without fused kernels ",
        std::ranges::count(all_parameters(*optimizer_), nullptr, [](const at::Tensor& parameter) {
          return backend_for(parameter.device());
        }));
  }
  sync_ = std::make_unique<distributed::GradientSync>(all_parameters(*optimizer_), std::move(model),
                                                      options_.data_parallel, shared, call);
}

ShardedState Step::sharded_state() {
  return {
      .optimizer = *optimizer_, .masters = masters(), .average = average_ ? &*average_ : nullptr};
}

void Step::shard(const char* call) {
  if (sharded_) sharded_state().shard(call);
}

void Step::unshard_earlier(const char* call) {
  std::vector<at::Tensor> cut = all_parameters(*optimizer_);
  std::erase_if(cut, [](const at::Tensor& parameter) { return !distributed::shard_of(parameter); });
  if (!cut.empty()) sharded_state().unshard(cut, call);
}

at::Tensor Step::held(const at::Tensor& parameter) const {
  return sharded_ ? distributed::shard_of(parameter)->values : parameter;
}

std::vector<at::Tensor> Step::held(const std::vector<at::Tensor>& parameters) const {
  return c10::fmap(parameters, [&](const at::Tensor& parameter) { return held(parameter); });
}

at::Tensor Step::held_part(const at::Tensor& parameter, const at::Tensor& values) const {
  if (!sharded_ || distributed::is_stub(values)) return distributed::held_values(values);
  return distributed::shard_of(parameter)->sharding.own(values);
}

void Step::cut_gradients() {
  const bool second_try = std::ranges::any_of(parameters(), [](const at::Tensor& parameter) {
    const auto shard = distributed::shard_of(parameter);
    return shard && shard->values.grad().defined();
  });
  shard("step");
  std::string with_gradients;
  for (const at::Tensor& parameter : parameters()) {
    const at::Tensor& grad = parameter.grad();
    with_gradients += grad.defined() ? '1' : '0';
    require<std::logic_error>(!grad.defined() || sync_->averages(parameter),
                              "step: a parameter was unfrozen, added or given a gradient after "
                              "unscale_(), which shard_state cannot follow; do it before");
    held(parameter).mutable_grad() =
        grad.defined() ? held_part(parameter, grad.detach().to_dense()) : at::Tensor();
  }
  if (second_try) return;  // the other ranks have gone on
  // The user has had the gradients in hand, and ranks that differ now would exchange other shards.
  distributed::World::get()
      .group(ParallelMode::DATA)
      .meet("step", c10::str(" with gradients for ", std::ranges::count(with_gradients, '1'),
                             " parameters, pattern ", std::hash<std::string>()(with_gradients)));
}

void Step::drop_shard_gradients() const {
  if (!sharded_) return;
  for (const at::Tensor& parameter : all_parameters(*optimizer_)) {
    if (const auto shard = distributed::shard_of(parameter)) shard->values.mutable_grad().reset();
  }
}

ParamTable::Totals Step::with_other_ranks_totals(const ParamTable::Totals& own, c10::Device device,
                                                 const Settings& settings) {
  if (settings.across_ranks) {
    kernels::Sums sum;
    for (const at::Tensor& total : own)
      sum = kernels::merge(sum, Readback(total).get<kernels::Sums>());
    distributed::Group& everyone = distributed::World::get().group(ParallelMode::GLOBAL);
    everyone.meet("step", " for the gradient norm");
    return {everyone.all_gather(DeviceValue(sum).bytes(), "step").flatten()};
  }
  if (!settings.in_shards) return own;
  // On the device, so that the host need not wait for the scan.
  const at::Tensor row =
      at::cat(c10::fmap(own, [&](const at::Tensor& total) { return total.to(device); }));
  distributed::Group& shards = sync_->shard_group();
  const at::Tensor rows = at::empty({shards.size(), row.numel()}, row.options());
  shards.all_gather_into(rows, row, "step").wait();
  return {rows.flatten()};
}

}  // namespace ampengine::detail
