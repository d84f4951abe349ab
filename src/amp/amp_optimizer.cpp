#include "ampengine/amp/amp_optimizer.h"

#include "amp/optimizer_core.h"
#include "ampengine/amp/autocast.h"
#include "ampengine/optim/factory.h"
#include "optim/schedule_rule.h"

namespace ampengine {

using detail::require;

AMPOptimizer::AMPOptimizer(detail::OptimizerRef optimizer, std::optional<c10::ScalarType> dtype,
                           const AMPOptions& options, std::shared_ptr<torch::nn::Module> model)
    : core_(std::make_shared<detail::OptimizerCore>(
          std::move(optimizer),
          detail::OptimizerCore::Settings{.call = "AMPOptimizer",
                                          .dtype = detail::checked_precision(dtype, "AMPOptimizer"),
                                          .options = options},
          std::move(model))) {}

void AMPOptimizer::zero_grad(bool set_to_none) { core_->zero_grad(set_to_none); }
void AMPOptimizer::backward(const at::Tensor& loss) { core_->backward(loss, std::nullopt); }
void AMPOptimizer::backward(const at::Tensor& loss, double weight) {
  core_->backward(loss, weight);
}
void AMPOptimizer::unscale_() { core_->unscale(); }
StepResult AMPOptimizer::step() { return core_->step(nullptr); }
StepResult AMPOptimizer::step(const std::function<at::Tensor()>& closure) {
  return core_->step(closure);
}
StepResult AMPOptimizer::flush() { return core_->flush(); }

void AMPOptimizer::set_schedule(const Schedule& schedule, std::optional<std::int64_t> position) {
  require(position.value_or(0) >= 0, "set_schedule: position is ", position.value_or(0),
          "; it must be at least 0");
  core_->attach(detail::checked_schedule(schedule, "set_schedule"), position);
}

double AMPOptimizer::learning_rate(std::size_t group) const {
  const auto& groups = inner().param_groups();
  require(group < groups.size(), "learning_rate: there is no group ", group, "; the optimizer has ",
          groups.size());
  return groups[group].options().get_lr() * core_->schedule_factor();
}

StateDict AMPOptimizer::state_dict() const {
  return core_->state(detail::Copy::kYes, "state_dict");
}

void AMPOptimizer::load_state_dict(const StateDict& state) {
  detail::StateReader reader(state, "load_state_dict");
  core_->prepare_load(reader)();
}

std::int64_t AMPOptimizer::skipped_steps() const { return core_->skipped_steps(); }
std::vector<std::string> AMPOptimizer::last_overflow() const { return core_->last_overflow(); }
void AMPOptimizer::watch_precision(std::int64_t interval) { core_->watch_precision(interval); }
PrecisionReport AMPOptimizer::precision_report() const { return core_->precision_report(); }

GradScaler& AMPOptimizer::scaler() const { return core_->scaler(); }
torch::optim::Optimizer& AMPOptimizer::inner() const { return core_->optimizer(); }

detail::OptimizerCore& detail::core_of(const AMPOptimizer& optimizer) { return *optimizer.core_; }

void add_param_group(const AMPOptimizer& optimizer, const ParamGroup& group) {
  add_param_group(optimizer.inner(), group);
}

}  // namespace ampengine
