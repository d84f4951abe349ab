#include "optim/gather_for_update.h"

#include <ATen/MemoryOverlap.h>

#include "optim/gather_ready.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/masters.h"
#include "optim/param_state.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

void require_updatable(const at::Tensor& weight, const at::Tensor& grad, std::size_t index,
                       const char* call) {
  require(weight.layout() == at::kStrided && grad.layout() == at::kStrided, call, ": parameter ",
          index, " or its gradient is sparse, and the fused optimizers need dense ones; use ",
          "torch::optim::SGD or Adagrad for it");
  require_supported(weight, index, call);
  require_supported(grad, index, call);
  require(weight.sizes() == grad.sizes() && weight.device() == grad.device(), call, ": parameter ",
          index, " is ", weight.sizes(), " on ", weight.device(), ", but its gradient is ",
          grad.sizes(), " on ", grad.device(), "; they must match");
}

/// The parameter's state, which follows it to another device, type or memory format.
const FusedParamState& state_for(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                                 const distributed::Shard* shard, const ParamTensors& param,
                                 const char* call) {
  const at::Tensor& weight = param.weight;
  const kernels::RuleId rule = param.options->rule_for(parameter, call);
  const bool needs_state = param.options->needs_state();
  const auto require_no_capture = [&] {
    require<std::logic_error>(!is_capturing(weight.device()), call, ": parameter ", param.parameter,
                              " has had no step yet; run one before capturing a CUDA graph");
  };
  auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) {
    require_no_capture();
    auto fresh = std::make_unique<FusedParamState>(rule, 0, weight.device());
    if (shard != nullptr) fresh->sharding = shard->sharding;
    found = optimizer.state().emplace(parameter.unsafeGetTensorImpl(), std::move(fresh)).first;
  }
  auto* state = dynamic_cast<FusedParamState*>(found->second.get());
  require<std::logic_error>(state == nullptr || !state->sharding || shard != nullptr, call,
                            ": this rank has only a shard of the optimizer's state; call step() on "
                            "the AMPOptimizer that has shard_state");
  if (state == nullptr || !state->fits(weight, rule)) {
    throw std::logic_error(c10::str(call, ": the optimizer's state does not fit parameter ",
                                    param.parameter, " of shape ", parameter.sizes(),
                                    "; after resizing a parameter, erase its entry in state()"));
  }
  if (needs_state && !state->arrays[0].defined()) require_no_capture();
  state->follow(weight, rule, needs_state);
  return *state;
}

/// Fills in the tensors of `param`. With a `shard`, that takes the parameter's place.
ParamTensors with_tensors(ParamTensors param, torch::optim::Optimizer& optimizer,
                          const at::Tensor& parameter, const distributed::Shard* shard,
                          Masters* masters, const char* call, StepTensors& result) {
  const at::Tensor& held = shard != nullptr ? shard->values : parameter;
  const at::Tensor& grad = held.grad();
  require_updatable(held, grad, param.parameter, call);
  param.weight = held;
  if (shard != nullptr) param.first_element = shard->sharding.own_span().offset;
  // A gradient of another type than its weight must not be rounded to 16 bits on the way.
  const c10::ScalarType grad_type = grad.scalar_type() == held.scalar_type()
                                        ? held.scalar_type()
                                        : moment_type(held.scalar_type());
  const bool has_master = masters != nullptr && is_narrow(held);
  const c10::ScalarType type = has_master ? held.scalar_type() : grad_type;
  if (!is_plain(held) || type != held.scalar_type()) {
    require(at::has_internal_overlap(held) != at::MemOverlap::Yes, call, ": parameter ",
            param.parameter, " is an expanded view, whose elements share memory; clone it");
    // Where it can, it keeps the order in memory, which compact state's groups follow.
    param.weight = is_plain(held) ? laid_out_like(held, held, type) : plain_copy(held, type);
    result.dense_copies.emplace_back(held, param.weight);
  }
  param.grad = laid_out_like(param.weight, grad, grad_type);
  param.state = &state_for(optimizer, parameter, shard, param, call);
  if (has_master && takes_remainder(param.state->rule, type)) {
    param.remainder = masters->remainder(held, param.weight);
  } else if (masters != nullptr) {
    param.master = masters->stored(held, param.weight);
  }
  return param;
}

/// Appends to `result`, with an empty entry for a parameter that has no gradient.
void gather_member(torch::optim::Optimizer& optimizer, Masters* masters, const char* call,
                   bool sharded, StepTensors& result) {
  std::size_t count = result.params.size();
  for (const auto& group : optimizer.param_groups()) {
    const FusedOptions& options = fused_options(group, call);
    options.check(call);  // set_lr takes anything
    const ParamTensors first{.parameter = count,
                             .group = static_cast<std::int32_t>(result.groups.size()),
                             .options = &options};
    result.params.resize(count + group.params().size());
    if (!sharded)
      gather_ready(optimizer, group.params(), masters, first,
                   std::span(result.params).subspan(count));
    for (const at::Tensor& parameter : group.params()) {
      const std::size_t index = count++;
      if (result.params[index].ready) continue;
      const auto shard = sharded ? distributed::shard_of(parameter) : nullptr;
      if (!(shard ? shard->values : parameter).grad().defined()) continue;
      result.params[index] =
          with_tensors({.parameter = index, .group = first.group, .options = &options}, optimizer,
                       parameter, shard.get(), masters, call, result);
    }
    if (result.groups.empty()) result.max_grad_norm = options.max_grad_norm();
    result.groups.push_back(options.values());
  }
}

void require_separate(const std::vector<ParamTensors>& params, const char* call) {
  for (const std::size_t place : overlapping(params, &ParamTensors::weight)) {
    require(
        false, call, ": parameter ", params[place].parameter,
        " shares memory with another parameter; tie weights by using one tensor in both places");
  }
}

}  // namespace

StepTensors gather_for_update(torch::optim::Optimizer& optimizer, Masters* masters,
                              const char* call, bool sharded) {
  StepTensors result;
  for (torch::optim::Optimizer* member : members_of(optimizer))
    gather_member(*member, masters, call, sharded, result);
  std::erase_if(result.params, [](const ParamTensors& param) { return param.options == nullptr; });
  require_separate(result.params, call);
  return result;
}

StepTensors gather_one_for_update(torch::optim::Optimizer& member, const FusedOptions& options,
                                  const at::Tensor& parameter, std::size_t index, Masters* masters,
                                  const char* call) {
  StepTensors result;
  result.groups = {options.values()};
  result.params = {with_tensors({.parameter = index, .options = &options}, member, parameter,
                                /*shard=*/nullptr, masters, call, result)};
  return result;
}

void require_separate(const std::vector<at::Tensor>& parameters, const char* call) {
  std::vector<ParamTensors> params;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    if (parameter.requires_grad() && parameter.layout() == at::kStrided && is_plain(parameter))
      params.push_back({.parameter = i, .weight = parameter});
  }
  require_separate(params, call);
}

}  // namespace ampengine::detail
