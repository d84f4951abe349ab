// `Updater` for optimizers that are not ours, LBFGS among them.
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/lbfgs.h>

#include <exception>

#include "hooks/leaves.h"
#include "optim/joined.h"
#include "optim/optimizer_state.h"
#include "optim/step_schedule.h"
#include "optim/updater.h"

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

/// Lets any optimizer work on masters: between `enter` and `leave`, each trainable 16-bit parameter
/// is its master. `leave` rounds the masters into the weights.
class MastersInPlace {
 public:
  explicit MastersInPlace(ParamStore& store) : store_(&store) {}
  MastersInPlace(const MastersInPlace&) = delete;
  MastersInPlace& operator=(const MastersInPlace&) = delete;
  /// Parameters still hold their masters here only if the optimizer threw. Its writes are dropped.
  ~MastersInPlace() {
    for (const auto& [param, narrow] : swapped_) swap_data(param->weight, narrow);
  }

  void enter() {
    for (const auto& param : store_->params()) {
      const at::Tensor& weight = param->weight;
      if (!weight.requires_grad() && !weight.grad().defined()) continue;
      param->record.has_trained = param->record.has_trained || weight.grad().defined();
      if (!is_narrow(weight)) param->record.master = {};
      if (!param->uses_master()) continue;
      const at::Tensor master = param->master().current(param->dense());
      widen_state(store_->optimizer(), weight);
      widen_gradient(weight);
      swapped_.emplace_back(param.get(), weight.tensor_data());
      swap_data(weight, master);
    }
  }

  void leave() {
    for (; !swapped_.empty(); swapped_.pop_back()) {
      const auto& [param, narrow] = swapped_.back();
      const at::Tensor master =
          param->weight.variable_data();  // the optimizer may have replaced it
      narrow.copy_(master);
      swap_data(param->weight, narrow);
      if (!master.is_alias_of(param->master().as_fp32(param->dense())))
        param->master().assign(param->dense(), master);
    }
  }

 private:
  ParamStore* store_;
  std::vector<std::pair<Param*, at::Tensor>> swapped_;  ///< With its 16-bit memory.
};

/// If `after_evaluation` throws `NotFinite`, this returns false, with everything as it was.
bool step_lbfgs(ParamStore& store, MastersInPlace& masters, const Updater::Closure& closure,
                const std::function<void()>& after_evaluation) {
  Snapshot before(store.optimizer(), store.weights());
  bool first = true;
  try {
    store.optimizer().step([&] {
      if (std::exchange(first, false)) return closure.first_loss;
      masters.leave();
      at::Tensor loss = closure.evaluate();
      masters.enter();
      after_evaluation();
      return loss;
    });
    return true;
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
}

bool is_skip(const std::shared_ptr<const Readback>& decision) {
  return decision && decision->get<kernels::StepDecision>().found_inf;
}

}  // namespace

bool is_lbfgs(const torch::optim::Optimizer& optimizer) {
  return dynamic_cast<const torch::optim::LBFGS*>(&optimizer) != nullptr;
}

std::shared_ptr<const Readback> Updater::clip_for_stock(const DecisionOptions& options) {
  const c10::NoGradGuard no_grad;
  if (!scan_gradients(table_, options, /*multiplies=*/false)) return nullptr;
  std::shared_ptr<const Readback> decision = table_.read_decision();
  const double factor = decision->get<kernels::StepDecision>().grad_factor;
  if (is_skip(decision) || options.max_norm == HUGE_VAL) return decision;
  for (const at::Tensor& weight : store_->weights()) widen_gradient(weight);
  if (clips_as_libtorch_ && options.spread == nullptr) {
    torch::nn::utils::clip_grad_norm_(store_->weights(), options.max_norm);
  } else if (factor != 1) {
    const StepTensors tensors = gather_gradients(store_->weights(), Access::kWrite, "step");
    table_.load(tensors, factor);
    table_.multiply(tensors);
  }
  return decision;
}

std::shared_ptr<const Readback> Updater::update_stock(const DecisionOptions& options,
                                                      const Closure& closure) {
  std::shared_ptr<const Readback> decision = clip_for_stock(options);
  if (!decision || is_skip(decision)) return decision;

  // The groups hold the scheduled rate only during the update, so that outside it they hold the
  // base rate, as a fused optimizer's do.
  torch::optim::Optimizer& optimizer = store_->optimizer();
  auto& groups = optimizer.param_groups();
  std::vector<double> base_rates;
  bool stepped = false;
  const auto tidy = c10::make_scope_exit([&] {
    for (std::size_t i = 0; i < base_rates.size(); ++i) groups[i].options().set_lr(base_rates[i]);
    if (!base_rates.empty()) sync_groups(optimizer);
    if (!stepped && options.schedule != nullptr) options.schedule->step_back();
  });
  if (options.schedule != nullptr && options.schedule->is_set()) {
    const double factor = decision->get<kernels::StepDecision>().lr_factor;
    for (auto& group : groups)
      group.options().set_lr(base_rates.emplace_back(group.options().get_lr()) * factor);
  }
  MastersInPlace masters(*store_);
  masters.enter();
  if (closure.evaluate) {
    DecisionOptions later = options;
    later.schedule = nullptr;
    stepped = step_lbfgs(*store_, masters, closure, [&] {
      std::shared_ptr<const Readback> next = clip_for_stock(later);
      if (!is_skip(next)) return;
      decision = std::move(next);
      throw NotFinite();
    });
  } else {
    optimizer.step();
    stepped = true;
  }
  masters.leave();
  if (stepped && store_->average_decay()) store_->move_averages({}, table_.skipped());
  return decision;
}

}  // namespace ampengine::detail
