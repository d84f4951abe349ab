#include "step/backward_update.h"

#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "hooks/gradient_hooks.h"
#include "optim/gather_for_update.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/param_groups.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

/// Whether the rest of backward may read the weight, and so needs its old values: a block that has
/// yet to be recomputed does, and so may whatever holds a view, such as a saved `weight.detach()`.
bool may_be_read(const at::Tensor& parameter) {
  return parameter.storage().use_count() > 1 || ReplayReads::include(parameter);
}

}  // namespace

void BackwardUpdate::require_possible(const torch::optim::Optimizer& optimizer,
                                      const LossScale& scale, const char* call) {
  require(!scale.enabled(), call,
          ": update_in_backward cannot go with loss scaling, which must see all gradients before "
          "it lets any weight change; use torch::kBFloat16, with scaler.enabled off");
  for (const torch::optim::Optimizer* member : members_of(optimizer)) {
    require(is_fused(*member), call, ": update_in_backward needs a fused optimizer, but this is ",
            c10::demangle(typeid(*member).name()), "; use one of get_optimizer's");
    for (const auto& group : member->param_groups()) {
      require(std::isinf(fused_options(group, call).max_grad_norm()), call,
              ": update_in_backward cannot go with LAMB's clipping, which needs the norm of all "
              "gradients; set its max_grad_norm to infinity");
    }
  }
  std::optional<c10::Device> device;
  for (const at::Tensor& parameter : all_parameters(optimizer)) {
    if (!parameter.requires_grad()) continue;
    const c10::Device first = device.value_or(parameter.device());
    require(first == parameter.device(), call,
            ": update_in_backward needs all parameters on one device, but they are on ", first,
            " and ", parameter.device());
    device = first;
  }
}

void BackwardUpdate::begin(const Parts& parts, const char* call) {
  list_once(*parts.optimizer, call);
  require_possible(*parts.optimizer, *parts.scale, call);
  parameters_ = all_parameters(*parts.optimizer);
  require_separate(parameters_, call);
  require<std::logic_error>(capture_of_first_gpu(parameters_) == 0, call,
                            ": update_in_backward cannot be captured in a CUDA graph");
  if (singles_.size() < parameters_.size()) singles_.resize(parameters_.size());
  places_.clear();
  totals_.clear();
  for (torch::optim::Optimizer* member : members_of(*parts.optimizer)) {
    for (const auto& group : member->param_groups()) {
      const FusedOptions& options = fused_options(group, call);
      options.check(call);
      for (const at::Tensor& parameter : group.params()) {
        const std::size_t index = places_.size();
        places_[parameter.unsafeGetTensorImpl()] = index;
        singles_[index].member = member;
        singles_[index].options = options;
        singles_[index].done = false;
      }
    }
  }
  if (parts.average != nullptr) parts.average->start(parameters_, parts.masters);
  sampling_ = parts.precision != nullptr && parts.precision->is_due();
  if (sampling_) parts.precision->begin_sample();
}

void BackwardUpdate::backward(const Parts& parts, const at::Tensor& loss) {
  // A reader that is done on the host may still be queued on another stream, and autograd orders
  // streams only along gradients, and at the end of the pass.
  const bool early = runs_on_one_stream(loss);
  std::vector<std::size_t> waiting;
  backward_leaf_by_leaf(loss, /*retain_graph=*/false, [&](const at::Tensor& leaf) {
    const auto place = places_.find(leaf.unsafeGetTensorImpl());
    if (place == places_.end() || !leaf.grad().defined()) return;
    waiting.push_back(place->second);
    for (auto index = waiting.begin(); early && index != waiting.end();) {
      if (may_be_read(parameters_[*index])) {
        ++index;
      } else {
        update(parts, *index);
        index = waiting.erase(index);
      }
    }
  });
  for (const std::size_t index : waiting) update(parts, index);
}

kernels::DecisionInputs BackwardUpdate::inputs_for(const Parts& parts,
                                                   DeviceDecision& decision) const {
  kernels::DecisionInputs inputs{.decision = decision.on(device_),
                                 .scaler = parts.scale->state_on(device_)};
  parts.schedule->add_to(inputs, device_);
  return inputs;
}

void BackwardUpdate::update(const Parts& parts, std::size_t index) {
  const c10::NoGradGuard no_grad;
  const at::Tensor& parameter = parameters_[index];
  Single& single = singles_[index];
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `begin` has set it.
  StepTensors tensors = gather_one_for_update(*single.member, *single.options, parameter, index,
                                              parts.masters, "backward");
  if (sampling_) parts.precision->add(tensors.params[0], 1);
  if (parts.average != nullptr) {
    parts.average->start({parameter}, parts.masters);
    parts.average->add_to(tensors, parameters_);
  }
  tensors.params[0].parameter = 0;  // so that its table counts the overflows of one parameter
  single.table.load(tensors);
  device_ =
      parts.scale->device().is_cuda() ? parts.scale->device() : single.table.decision_device();
  kernels::DecisionInputs inputs = inputs_for(parts, single.decision);
  inputs.keep_position = true;
  const ParamTable::Totals total = single.table.scan();
  single.table.decide(total, inputs, device_);
  single.table.count_overflows(single.decision);
  single.table.update(single.decision);
  tensors.finish_writing();
  totals_.push_back(total[0]);
  single.done = true;
  parameter.mutable_grad().reset();
}

bool BackwardUpdate::finish(const Parts& parts, DeviceDecision& decision) {
  std::vector<std::size_t> late;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (!singles_[i].done || !parameters_[i].grad().defined()) continue;
    parameters_[i].mutable_grad().reset();
    late.push_back(i);
  }
  require<std::logic_error>(late.empty(), "step: parameter ", late.empty() ? 0 : late.front(),
                            " got more of a gradient after update_in_backward had updated it, and "
                            "that is dropped; add the losses up, and run one backward pass a step");
  std::vector<at::Tensor> others;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].grad().defined()) update(parts, i);
    if (!singles_[i].done) others.push_back(parameters_[i]);
  }
  if (totals_.empty()) return false;
  all_.decide({at::cat(totals_)}, inputs_for(parts, decision), device_);
  if (parts.average != nullptr) parts.average->move_others(others, {}, parts.masters, decision);
  return true;
}

bool BackwardUpdate::reached(const at::Tensor& parameter) const {
  const auto place = places_.find(parameter.unsafeGetTensorImpl());
  return place != places_.end() && singles_[place->second].done;
}

void BackwardUpdate::add_overflows(std::vector<kernels::OverflowCount>& sum) const {
  for (std::size_t i = 0; i < std::min(sum.size(), singles_.size()); ++i) {
    std::vector<kernels::OverflowCount> own = {sum[i]};
    singles_[i].table.add_overflows(own);
    sum[i] = own[0];
  }
}

void BackwardUpdate::forget_overflows() {
  for (Single& single : singles_) single.table.forget_overflows();
}

}  // namespace ampengine::detail
