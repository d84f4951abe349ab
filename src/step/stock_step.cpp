// `Step`'s update for optimizers that are not ours. The host reads the decision, and so waits.
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/lbfgs.h>

#include <exception>

#include "optim/joined.h"
#include "step/step.h"

namespace ampengine::detail {
namespace {

/// Stops LBFGS from inside its closure.
struct NotFinite : std::exception {};

/// Weights and optimizer state, to go back to.
class Snapshot {
 public:
  Snapshot(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters)
      : optimizer_(&optimizer) {
    for (const at::Tensor& parameter : parameters) {
      weights_.emplace_back(parameter, parameter.detach().clone());
    }
    for (const auto& [key, state] : optimizer.state()) {
      auto& copy = state_[key] = state->clone();
      // The copy shares its tensors, and this is the one that LBFGS overwrites.
      auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(copy.get());
      if (lbfgs != nullptr && lbfgs->prev_flat_grad().defined()) {
        lbfgs->prev_flat_grad(lbfgs->prev_flat_grad().clone());
      }
    }
  }

  void restore() {
    const c10::NoGradGuard no_grad;
    for (const auto& [parameter, saved] : weights_) parameter.copy_(saved);
    optimizer_->state() = std::move(state_);
  }

 private:
  torch::optim::Optimizer* optimizer_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;
  std::decay_t<decltype(std::declval<torch::optim::Optimizer>().state())> state_;
};

}  // namespace

std::optional<kernels::StepDecision> Step::prepare_gradients(LossScale& scale,
                                                             const Settings& settings) {
  const c10::NoGradGuard no_grad;
  if (settings.masters != nullptr) widen_gradients(parameters());
  const bool clip_apart =
      settings.stock_clipping && settings.divisor == 1 && !settings.across_ranks;
  const Access access = clip_apart ? Access::kRead : Access::kWrite;
  StepTensors tensors = gather_gradients(parameters(), access, "step");
  if (!scan_and_decide(table_, tensors, scale, settings)) return std::nullopt;
  result_ = std::make_shared<Readback>(decision_.bytes());
  const auto decision = result_->get<kernels::StepDecision>();
  if (decision.found_inf) return decision;

  if (clip_apart) {
    if (settings.max_norm) torch::nn::utils::clip_grad_norm_(parameters(), *settings.max_norm);
  } else if (decision.grad_factor != 1) {
    table_.multiply(decision_);
    tensors.finish_writing();
  }
  if (settings.masters == nullptr) narrow_gradients(parameters());  // they added up in fp32
  gradient_scale_.after_unscaling();
  phase_ = Phase::kUnscaled;  // should the optimizer throw, a second try must not unscale again
  return decision;
}

bool Step::step_with_closure(LossScale& scale, const Settings& settings, MastersInPlace& masters) {
  Snapshot before(*optimizer_, parameters());
  const std::shared_ptr<const Readback> first_result = result_;
  Settings later = settings;
  later.scheduled = false;
  bool first = true;
  try {
    optimizer_->step([&] {
      if (std::exchange(first, false)) return settings.first_loss;
      phase_ = Phase::kSynced;  // so that the closure can call backward again
      masters.leave();
      at::Tensor loss = settings.closure();
      masters.enter();
      const std::optional<kernels::StepDecision> decision = prepare_gradients(scale, later);
      if (decision && decision->found_inf) throw NotFinite();
      return loss;
    });
  } catch (const NotFinite&) {
    before.restore();
    return false;
  } catch (...) {
    masters.leave();
    masters.enter();
    before.restore();
    masters.leave();
    throw;
  }
  result_ = first_result;
  return true;
}

void Step::update_stock(LossScale& scale, const Settings& settings) {
  const std::optional<kernels::StepDecision> decision = prepare_gradients(scale, settings);
  if (!decision || decision->found_inf) return;

  // The groups hold the scheduled rate only during the update, so that outside it they hold the
  // base rate, as a fused optimizer's do.
  auto& groups = optimizer_->param_groups();
  std::vector<double> base_rates;
  bool stepped = false;
  const auto tidy = c10::make_scope_exit([&] {
    for (std::size_t i = 0; i < base_rates.size(); ++i) groups[i].options().set_lr(base_rates[i]);
    if (!base_rates.empty()) sync_groups(*optimizer_);
    if (!stepped && settings.scheduled) schedule_.step_back();
  });
  if (settings.scheduled) {
    for (auto& group : groups) {
      group.options().set_lr(base_rates.emplace_back(group.options().get_lr()) *
                             decision->lr_factor);
    }
  }
  MastersInPlace masters(settings.masters, *optimizer_);
  masters.enter();
  if (settings.closure) {
    stepped = step_with_closure(scale, settings, masters);
  } else {
    optimizer_->step();
    stepped = true;
  }
  masters.leave();
  if (stepped && average_) average_->move_others(parameters(), {}, settings.masters, decision_);
}

}  // namespace ampengine::detail
