#include "ampengine/amp/amp_optimizer.h"

#include <torch/nn/module.h>
#include <torch/optim/lbfgs.h>

#include "amp/buffer_watch.h"
#include "amp/scaler.h"
#include "ampengine/amp/autocast.h"
#include "ampengine/optim/factory.h"
#include "optim/optimizer_state.h"
#include "optim/schedule_rule.h"

namespace ampengine {
namespace {

using detail::require;

/// Backward and the update never run under autocast, even inside the user's own scope.
using NoAutocast = c10::impl::ExcludeDispatchKeyGuard;

constexpr const char* kScalerPrefix = "grad_scaler.";

GradScalerOptions scaler_options(const AMPOptions& options, std::optional<c10::ScalarType> dtype) {
  GradScalerOptions scaler = options.scaler;
  scaler.enabled = scaler.enabled.value_or(dtype == c10::kHalf);
  return scaler;
}

std::string name_in(const torch::nn::Module& model, const at::Tensor& parameter) {
  for (const auto& item : model.named_parameters()) {
    if (item.value().is_same(parameter)) return item.key();
  }
  return {};
}

void schedule_fields(const auto& visit, kernels::ScheduleRule& rule, std::int64_t& position) {
  visit("schedule.cosine", rule.cosine);
  visit("schedule.warmup_steps", rule.warmup_steps);
  visit("schedule.total_steps", rule.total_steps);
  visit("schedule.floor", rule.floor);
  visit("schedule.position", position);
}

}  // namespace

struct AMPOptimizer::State {
  detail::OptimizerRef optimizer;
  GradScaler scaler;
  std::optional<double> max_norm;
  bool amp_off;
  std::optional<detail::AttachedSchedule> schedule = std::nullopt;
  std::unique_ptr<detail::BufferWatch> buffers = nullptr;

  [[nodiscard]] detail::Scaler& engine() const { return *scaler.scaler_; }

  void attach(const kernels::ScheduleRule& rule, std::optional<std::int64_t> position) {
    if (!schedule)
      schedule =
          detail::AttachedSchedule{.rule = rule, .position = detail::DeviceValue<std::int64_t>()};
    schedule->rule = rule;
    if (position) schedule->position.write(*position);
  }

  StepResult step(detail::StepSettings settings) {
    const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
    settings.schedule = schedule ? &*schedule : nullptr;
    settings.max_norm = max_norm;
    settings.exact_clipping = amp_off && !engine().enabled();
    StepResult result = engine().step(*optimizer, std::move(settings));
    const bool skipped = engine().known_to_skip(*optimizer);
    engine().update();
    if (skipped && buffers) buffers->check();
    return result;
  }
};

AMPOptimizer::AMPOptimizer(detail::OptimizerRef optimizer, std::optional<c10::ScalarType> dtype,
                           const AMPOptions& options, std::shared_ptr<torch::nn::Module> model) {
  dtype = detail::checked_precision(dtype, "AMPOptimizer");
  require(options.max_norm.value_or(1) > 0, "AMPOptimizer: max_norm is ",
          options.max_norm.value_or(1), "; it must be above 0, or unset for no clipping");
  require(options.accumulation_steps == 1, "AMPOptimizer: accumulation_steps is ",
          options.accumulation_steps, "; only 1 is supported");
  state_ = std::make_shared<State>(State{.optimizer = std::move(optimizer),
                                         .scaler = GradScaler(scaler_options(options, dtype)),
                                         .max_norm = options.max_norm,
                                         .amp_off = !dtype});
  require(!scaler().is_enabled() || dynamic_cast<torch::optim::LBFGS*>(&inner()) == nullptr,
          "AMPOptimizer: LBFGS cannot work under loss scaling, as it evaluates the loss many times "
          "in one step; use torch::kBFloat16, or set scaler.enabled = false");
  detail::list_once(inner(), "AMPOptimizer");
  state_->engine().set_owner(inner());
  if (model) {
    state_->buffers = std::make_unique<detail::BufferWatch>(model);
    state_->engine().set_namer(
        [model = std::move(model)](const at::Tensor& tensor) { return name_in(*model, tensor); });
  }
}

void AMPOptimizer::zero_grad(bool set_to_none) {
  inner().zero_grad(set_to_none);
  // A batch given up after unscale_: the next gradients are scaled again.
  if (state_->engine().in_round(inner())) state_->engine().update();
}

void AMPOptimizer::backward(const at::Tensor& loss) {
  require(loss.defined(), "backward: the loss is an undefined tensor; pass the criterion's result");
  require(loss.numel() == 1, "backward: the loss has shape ", loss.sizes(),
          "; reduce it to one number with mean() or sum()");
  require(loss.requires_grad(),
          "backward: the loss has no autograd history; compute it from the parameters, outside "
          "NoGradGuard");
  require<std::logic_error>(!state_->engine().in_round(inner()),
                            "backward: called after unscale_(), which would mix scaled and "
                            "unscaled gradients; call step() or zero_grad() first");
  const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
  at::Tensor scaled;
  {
    const c10::AutoGradMode enable_grad(true);
    scaled = state_->engine().scale(loss);
  }
  scaled.backward();
}

void AMPOptimizer::unscale_() { state_->engine().unscale(inner()); }

StepResult AMPOptimizer::step() {
  require(dynamic_cast<torch::optim::LBFGS*>(&inner()) == nullptr,
          "step: LBFGS needs a closure; call step(closure)");
  return state_->step({});
}

StepResult AMPOptimizer::step(const std::function<at::Tensor()>& closure) {
  if (!closure) return step();
  const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  const auto evaluate = [&] {
    // Later evaluations come from inside the update, but get the caller's autocast state too.
    auto keys = c10::impl::tls_local_dispatch_key_set();
    keys.excluded_ = excluded;
    const c10::impl::ForceDispatchKeyGuard callers_keys(keys);
    const c10::AutoGradMode enable_grad(true);
    return closure();
  };
  const at::Tensor loss = evaluate();
  detail::StepSettings settings;
  if (dynamic_cast<torch::optim::LBFGS*>(&inner()) != nullptr) {
    settings.closure = evaluate;
    settings.first_loss = loss;
  }
  return {state_->step(std::move(settings)), loss};
}

void AMPOptimizer::set_schedule(const Schedule& schedule, std::optional<std::int64_t> position) {
  require(position.value_or(0) >= 0, "set_schedule: position is ", position.value_or(0),
          "; it must be at least 0");
  state_->attach(detail::checked_rule(schedule, "set_schedule"), position);
}

double AMPOptimizer::learning_rate(std::size_t group) const {
  const auto& groups = inner().param_groups();
  require(group < groups.size(), "learning_rate: there is no group ", group, "; the optimizer has ",
          groups.size());
  const auto& schedule = state_->schedule;
  return groups[group].options().get_lr() *
         (schedule ? kernels::schedule_factor(schedule->rule, schedule->position.read()) : 1);
}

StateDict AMPOptimizer::state_dict() const {
  detail::list_once(inner(), "state_dict");
  StateDict state = detail::optimizer_state(inner());
  detail::write_scaler(state_->engine().snapshot(), kScalerPrefix, state);
  if (auto& schedule = state_->schedule) {
    std::int64_t position = schedule->position.read();
    schedule_fields(
        [&](const char* name, auto value) { state.scalars[name] = static_cast<double>(value); },
        schedule->rule, position);
  }
  return state;
}

void AMPOptimizer::load_state_dict(const StateDict& state) {
  constexpr const char* kCall = "load_state_dict";
  state_->engine().require_between_rounds(kCall);
  detail::list_once(inner(), kCall);
  detail::StateReader reader(state, kCall);

  detail::ScalerSnapshot scaler = state_->engine().snapshot();
  if (reader.has_prefix(kScalerPrefix)) scaler = detail::read_scaler(scaler, kScalerPrefix, reader);
  const bool scheduled = reader.has_prefix("schedule.");
  kernels::ScheduleRule rule;
  std::int64_t position = 0;
  if (scheduled) {
    schedule_fields([&](const char* name, auto& value) { reader.read(name, value); }, rule,
                    position);
    detail::checked_rule({.floor = rule.floor}, kCall);
  }
  detail::load_optimizer_state(inner(), reader);  // the last step that can fail

  state_->engine().restore(scaler);
  if (scheduled) state_->attach(rule, position);
}

GradScaler& AMPOptimizer::scaler() const { return state_->scaler; }
torch::optim::Optimizer& AMPOptimizer::inner() const { return *state_->optimizer; }

void add_param_group(const AMPOptimizer& optimizer, const ParamGroup& group) {
  add_param_group(optimizer.inner(), group);
}

}  // namespace ampengine
