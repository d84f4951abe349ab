#include "step/in_backward_step.h"

#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/log.h"
#include "hooks/backward_graph.h"
#include "hooks/dispatch.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/param_groups.h"

namespace ampengine::detail {
namespace {

/// Whether the rest of backward may read the weight, and so needs its old values: a block that has
/// yet to be recomputed does, and so may whatever holds a view, such as a saved `weight.detach()`.
bool may_be_read(const at::Tensor& parameter) {
  return parameter.storage().use_count() > 1 || ReplayReads::include(parameter);
}

void require_possible(const torch::optim::Optimizer& optimizer, const LossScale& scale,
                      const char* call) {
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

StepOptions in_backward(const StepOptions& options, const char* call) {
  require(!options.max_norm, call,
          ": update_in_backward cannot go with clipping, which needs the norm of all gradients "
          "before the first update; set clip_grad_norm to 0");
  require(options.accumulation_steps == 1, call,
          ": update_in_backward cannot go with accumulation, as it keeps no gradient; set "
          "accumulation_steps to 1");
  require(!options.data_parallel.enabled || get_world_size() == 1, call,
          ": update_in_backward cannot go with several ranks; use data_parallel.shard_state, or "
          "turn data_parallel.enabled off");
  return options;
}

}  // namespace

InBackwardStep::InBackwardStep(const OptimizerRef& optimizer, const StepOptions& options,
                               const std::shared_ptr<LossScale>& scale,
                               const std::shared_ptr<torch::nn::Module>& model, const char* call)
    : Step(optimizer, in_backward(options, call), scale, model, call) {
  require_possible(*optimizer_, *scale_, call);
}

void InBackwardStep::require_no_update_begun(const char* call) const {
  require<std::logic_error>(!grads_.weighted().has_value(), call,
                            ": with update_in_backward, the last backward() has already updated "
                            "the weights; call step() after each backward()");
}

void InBackwardStep::zero_grad(bool set_to_none) {
  require_no_update_begun("zero_grad");
  Step::zero_grad(set_to_none);
}

void InBackwardStep::begin(const char* call) {
  params_.refresh(call);
  require_possible(*optimizer_, *scale_, call);
  require_separate(weights(), call);
  require<std::logic_error>(capture_of_first_gpu(weights()) == 0, call,
                            ": update_in_backward cannot be captured in a CUDA graph");
  if (singles_.size() < weights().size()) singles_.resize(weights().size());
  done_.assign(weights().size(), false);
  places_.clear();
  totals_.clear();
  for (const FusedGroup& group : fused_groups(*optimizer_, call)) {
    for (std::size_t i = group.begin; i < group.end; ++i) {
      places_[weights()[i].unsafeGetTensorImpl()] = i;
      singles_[i].group = {group.optimizer, &singles_[i].options.emplace(*group.options), i, i + 1};
    }
  }
  params_.start_averages();
  sampling_ = checks_.precision && checks_.precision->is_due();
  if (sampling_ && checks_.precision) checks_.precision->begin_sample();
}

void InBackwardStep::backward(const at::Tensor& loss, std::optional<double> weight,
                              bool retain_graph) {
  const NoAutocast no_autocast;
  require_no_update_begun("backward");
  checks_.before_backward(loss, weight);
  require(!retain_graph,
          "backward: update_in_backward changes the weights that a retained graph would need; add "
          "the losses up, and run one backward pass");
  begin("backward");
  // The mean over a single batch does not depend on its weight, unless that is 0.
  if (weight != 0) {
    try {
      const c10::AutoGradMode enable_grad(true);
      update_as_gradients_come(scale_->scale(loss, this));
    } catch (...) {
      optimizer_->zero_grad();
      if (!totals_.empty())
        log(LogLevel::kWarning,
            "backward: it failed half-way, when update_in_backward had updated some of the "
            "weights");
      throw;
    }
    checks_.after_backward(loss, [&](const at::Tensor& each) -> bool {
      return done_[places_.at(each.unsafeGetTensorImpl())];
    });
  }
  grads_.end_backward(std::nullopt);
}

void InBackwardStep::update_as_gradients_come(const at::Tensor& loss) {
  // A reader that is done on the host may still be queued on another stream, and autograd orders
  // streams only along gradients, and at the end of the pass.
  const bool early = runs_on_one_stream(loss);
  std::vector<std::size_t> waiting;
  backward_leaf_by_leaf(loss, /*retain_graph=*/false, [&](const at::Tensor& leaf) {
    const auto place = places_.find(leaf.unsafeGetTensorImpl());
    if (place == places_.end() || !leaf.grad().defined()) return;
    waiting.push_back(place->second);
    for (auto index = waiting.begin(); early && index != waiting.end();) {
      if (may_be_read(weights()[*index])) {
        ++index;
      } else {
        update_one(*index);
        index = waiting.erase(index);
      }
    }
  });
  for (const std::size_t index : waiting) update_one(index);
}

void InBackwardStep::update_one(std::size_t index) {
  Single& single = singles_[index];
  if (sampling_ && checks_.precision) checks_.precision->add(index, weights()[index]);
  Updater::update_fused(params_, {&single.group, 1},
                        {.scaler = &scale_->state(), .schedule = &schedule_, .keep_position = true},
                        single.table);
  totals_.push_back(single.table.totals()[0]);
  done_[index] = true;
  weights()[index].mutable_grad().reset();
}

void InBackwardStep::unscale() {
  throw std::logic_error(
      "unscale_: with update_in_backward, backward() leaves no gradients to read or clip; step()'s "
      "result has their norm");
}

// It updates the parameters whose gradients came another way, and decides what the step reports.
StepResult InBackwardStep::step(const std::function<at::Tensor()>& closure) {
  const at::Tensor loss = closure ? closure() : at::Tensor();
  const NoAutocast no_autocast;
  checks_.before_step(/*capture=*/0);
  if (!grads_.weighted().has_value()) {
    begin("step");
    grads_.end_backward(std::nullopt);
  }
  std::vector<std::size_t> late;
  for (std::size_t i = 0; i < done_.size(); ++i) {
    if (!done_[i] || !weights()[i].grad().defined()) continue;
    weights()[i].mutable_grad().reset();
    late.push_back(i);
  }
  require<std::logic_error>(late.empty(), "step: parameter ", late.empty() ? 0 : late.front(),
                            " got more of a gradient after update_in_backward had updated it, and "
                            "that is dropped; add the losses up, and run one backward pass a step");
  for (std::size_t i = 0; i < done_.size(); ++i) {
    if (weights()[i].grad().defined()) update_one(i);
  }
  if (totals_.empty()) return {end_update(nullptr), loss};
  whole_.decide({at::cat(totals_)}, {.scaler = &scale_->state(), .schedule = &schedule_});
  params_.move_averages(done_, whole_.skipped());
  return {end_update(whole_.read_decision()), loss};
}

StateDict InBackwardStep::state(Copy copy, const char* call) {
  require_no_update_begun(call);
  return Step::state(copy, call);
}

Commit InBackwardStep::prepare_load(StateReader& from) {
  require(
      !from.has_prefix("window."), from.call(),
      ": the state has an open accumulation window, which update_in_backward cannot go on with");
  return Step::prepare_load(from);
}

}  // namespace ampengine::detail
