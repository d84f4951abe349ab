#include "ampengine/amp/amp_optimizer.h"

#include <c10/util/ScopeExit.h>

#include "amp/optimizer_link.h"
#include "amp/setup_warnings.h"
#include "amp/wrappers.h"
#include "ampengine/amp/autocast.h"
#include "ampengine/detail/bindings.h"
#include "ampengine/optim/factory.h"
#include "base/log.h"
#include "diagnostics/precision_advice.h"
#include "hooks/dispatch.h"
#include "hooks/thread_modes.h"
#include "optim/joined.h"
#include "step/in_backward_step.h"

namespace ampengine {
namespace detail {
namespace {

constexpr const char* kScalerPrefix = "grad_scaler.";

GradScalerOptions scaler_for(std::optional<c10::ScalarType> dtype, GradScalerOptions options) {
  options.enabled = options.enabled.value_or(dtype == c10::kHalf);
  return options;
}

}  // namespace

AMPOptimizerImpl::AMPOptimizerImpl(OptimizerRef optimizer, std::optional<c10::ScalarType> dtype,
                                   const AMPOptions& options, bool update_in_backward,
                                   std::shared_ptr<torch::nn::Module> model, const char* call)
    : scaler_(scaler_for(dtype, options.scaler)), model_(std::move(model)) {
  const OrdinaryThread ordinary(*optimizer);
  require(!is_lbfgs(*optimizer) || !scaler_.is_enabled(), call,
          ": LBFGS cannot work under loss scaling, as it evaluates the loss many times in one "
          "step; use torch::kBFloat16, or set scaler.enabled = false");
  GradScalerImpl& scaler = impl_of(scaler_);
  scaler_.in_wrapper_ = true;
  scaler.scale->serve_wrapper();
  scaler.model = model_;
  const StepOptions step_options{.dtype = dtype,
                                 .max_norm = options.max_norm,
                                 .accumulation_steps = options.accumulation_steps,
                                 .data_parallel = options.data_parallel};
  torch::optim::Optimizer& inner = *optimizer;
  if (update_in_backward) {
    step_ = std::make_shared<InBackwardStep>(std::move(optimizer), step_options, scaler.scale,
                                             model_, call);
  } else {
    step_ = std::make_shared<Step>(std::move(optimizer), step_options, scaler.scale, model_, call);
  }
  scaler.steps[&inner] = step_;
  if (model_) buffers_.emplace(model_);
  warn_if_too_many_to_save(*step_, model_.get(), call);

  const StateDict loaded_before = link_wrapper(inner, self_);
  if (loaded_before.scalars.empty()) return;
  StateReader reader(loaded_before, call, Copy::kNo);
  const Commit load_average = step_->params().prepare_average_load(reader);
  prepare_own_load(reader)();
  load_average();
}

// A copy of the scaler must not keep the optimizer alive.
AMPOptimizerImpl::~AMPOptimizerImpl() { impl_of(joined_).steps.erase(&step_->optimizer()); }

Step& AMPOptimizerImpl::joined_step() {
  GradScalerImpl& scaler = impl_of(scaler_);
  if (&scaler == &impl_of(joined_)) return *step_;
  scaler.steps[&step_->optimizer()] = step_;
  impl_of(std::exchange(joined_, scaler_)).steps.erase(&step_->optimizer());
  step_->use_scale(scaler.scale);
  if (step_->phase() == Phase::kDone) step_->reset();
  return *step_;
}

StepResult AMPOptimizerImpl::update_scale_if_done(StepResult result) {
  if (step_->phase() != Phase::kDone) return result;
  const bool skipped = step_->known_to_skip();
  scaler_.update();
  if (skipped && buffers_) buffers_->check();
  return result;
}

StateDict AMPOptimizerImpl::state(Copy copy, const char* call) {
  const OrdinaryThread ordinary(step_->optimizer());
  StateDict state = joined_step().state(copy, call);
  step_->scale().snapshot().write(kScalerPrefix, state);
  return state;
}

Commit AMPOptimizerImpl::prepare_own_load(StateReader& from) {
  LossScaleSnapshot snapshot = joined_step().scale().snapshot();
  impl_of(scaler_).require_between_steps(from.call());
  if (from.has_prefix(kScalerPrefix)) snapshot = snapshot.after_loading(kScalerPrefix, from);
  return [this, snapshot, load_step = step_->prepare_load(from)] {
    load_step();
    impl_of(scaler_).restore(snapshot);
  };
}

Commit AMPOptimizerImpl::prepare_load(StateReader& from, bool with_masters) {
  const Commit load_own = prepare_own_load(from);
  return [load_own, load_params = step_->params().prepare_load(from, with_masters)] {
    load_params();
    load_own();
  };
}

PrecisionReport AMPOptimizerImpl::precision_report() {
  const std::optional<PrecisionWatch>& watch = step_->precision();
  if (!watch) {
    throw std::logic_error(
        "precision_report: nothing is being sampled; call watch_precision() before training");
  }
  const kernels::LossScaleState state = joined_step().scale().snapshot().state;
  PrecisionReport report{.scale = state.scale, .skipped_steps = state.skipped_steps};
  const std::vector<at::Tensor>& parameters = step_->weights();
  std::unordered_map<const void*, std::size_t> places;
  for (std::size_t i = 0; i < parameters.size(); ++i)
    places[parameters[i].unsafeGetTensorImpl()] = i;
  const auto add = [&](const std::string& name, const at::Tensor& parameter) {
    const auto place = places.extract(parameter.unsafeGetTensorImpl());
    if (!place) return;
    GradientPrecision row{.name = name,
                          .skips = step_->params().params()[place.mapped()]->overflows().skips};
    if (watch->describe(place.mapped(), report.scale, row) || row.skips > 0)
      report.parameters.push_back(std::move(row));
  };
  if (model_) {
    for (const auto& item : model_->named_parameters()) add(item.key(), item.value());
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) add(joined("parameter ", i), parameters[i]);
  report.advice = advice_for(report, step_->options().dtype == at::kHalf);
  return report;
}

AMPOptimizerImpl& impl_of(const AMPOptimizer& optimizer) { return *optimizer.impl_; }

StateDict live_state_dict(const AMPOptimizer& optimizer) {
  return impl_of(optimizer).state(Copy::kNo, "state_dict");
}

}  // namespace detail

using detail::require;

AMPOptimizer::AMPOptimizer(detail::OptimizerRef optimizer, std::optional<c10::ScalarType> dtype,
                           const AMPOptions& options, std::shared_ptr<torch::nn::Module> model)
    : impl_(std::make_shared<detail::AMPOptimizerImpl>(
          std::move(optimizer), detail::checked_precision(dtype, "AMPOptimizer"), options,
          /*update_in_backward=*/false, std::move(model), "AMPOptimizer")) {}

void AMPOptimizer::zero_grad(bool set_to_none) {
  const detail::OrdinaryThread ordinary(inner());
  impl_->joined_step().zero_grad(set_to_none);
  impl_->update_scale_if_done();  // ends a step that was abandoned after unscale_()
}
void AMPOptimizer::backward(const at::Tensor& loss) { run_backward(loss, std::nullopt, false); }
void AMPOptimizer::backward(const at::Tensor& loss, double weight) {
  run_backward(loss, weight, false);
}
void AMPOptimizer::backward(const at::Tensor& loss, double weight, bool retain_graph) {
  run_backward(loss, weight, retain_graph);
}
void AMPOptimizer::run_backward(const at::Tensor& loss, std::optional<double> weight,
                                bool retain_graph) {
  const detail::TrainingCall call("backward", inner());
  impl_->joined_step().backward(loss, weight, retain_graph);
  if (weight != 0) detail::impl_of(scaler()).drop_failed_steps();
}
void AMPOptimizer::unscale_() {
  const detail::TrainingCall call("unscale_", inner());
  impl_->joined_step().unscale();
}
StepResult AMPOptimizer::step() {
  const detail::TrainingCall call("step", inner());
  return impl_->update_scale_if_done(impl_->joined_step().step(nullptr));
}
StepResult AMPOptimizer::step(const std::function<at::Tensor()>& closure) {
  const detail::TrainingCall call("step", inner());
  if (!closure) return step();
  // LBFGS evaluates from inside the update, but the closure gets the caller's autocast state.
  return impl_->update_scale_if_done(
      impl_->joined_step().step([&closure, callers = detail::AutocastState()] {
        const auto go_back =
            c10::make_scope_exit([present = detail::AutocastState()] { present.restore(); });
        callers.restore();
        const c10::AutoGradMode enable_grad(true);
        return closure();
      }));
}
StepResult AMPOptimizer::flush() {
  const detail::TrainingCall call("flush", inner());
  return impl_->update_scale_if_done(impl_->joined_step().flush());
}

void AMPOptimizer::set_schedule(const Schedule& schedule, std::optional<std::int64_t> position) {
  require(position.value_or(0) >= 0, "set_schedule: position is ", position.value_or(0),
          "; it must be at least 0");
  const detail::OrdinaryThread ordinary(inner());
  impl_->step().schedule().set(schedule, position);
}

namespace {

torch::optim::OptimizerOptions& options_of_group(torch::optim::Optimizer& optimizer,
                                                 std::size_t group, const char* call) {
  detail::sync_groups(optimizer);
  auto& groups = optimizer.param_groups();
  require(group < groups.size(), call, ": there is no group ", group, "; the optimizer has ",
          groups.size());
  return groups[group].options();
}

}  // namespace

double AMPOptimizer::learning_rate(std::size_t group) const {
  return options_of_group(inner(), group, "learning_rate").get_lr() *
         impl_->step().schedule().factor();
}

void AMPOptimizer::set_learning_rate(double lr, std::size_t group) {
  require(lr >= 0 && std::isfinite(lr), "set_learning_rate: lr is ", lr,
          "; it must be finite and at least 0");
  options_of_group(inner(), group, "set_learning_rate").set_lr(lr);
  detail::sync_groups(inner());
}

void AMPOptimizer::set_learning_rate(double lr) {
  for (std::size_t group = 0; group < inner().param_groups().size(); ++group)
    set_learning_rate(lr, group);
}

void AMPOptimizer::keep_rows(const at::Tensor& parameter, const at::Tensor& rows) {
  const detail::TrainingCall call("keep_rows", inner());
  impl_->step().change_rows(
      parameter, [&] { return detail::RowChange::keeping(parameter, rows); }, "keep_rows");
}

void AMPOptimizer::append_rows(const at::Tensor& parameter, const at::Tensor& values) {
  const detail::TrainingCall call("append_rows", inner());
  impl_->step().change_rows(
      parameter, [&] { return detail::RowChange::appending(parameter, values); }, "append_rows");
}

void AMPOptimizer::track_average(double decay) { impl_->step().params().track_average(decay); }

AverageScope::AverageScope(const AMPOptimizer& optimizer) : optimizer_(optimizer) {
  const detail::OrdinaryThread ordinary(optimizer.inner());
  const detail::AMPOptimizerImpl& impl = detail::impl_of(optimizer);
  put_back_ = impl.step().params().show_average(impl.model() ? impl.model()->buffers()
                                                             : std::vector<at::Tensor>());
}

AverageScope::~AverageScope() {
  try {
    const detail::OrdinaryThread ordinary(optimizer_.inner());
    put_back_();
  } catch (const std::exception& error) {  // the optimizer then refuses to go on
    detail::log(LogLevel::kWarning,
                std::string("AverageScope: the weights were not put back: ") + error.what());
  }
}

StateDict AMPOptimizer::state_dict() const {
  return impl_->state(detail::Copy::kYes, "state_dict");
}

void AMPOptimizer::load_state_dict(const StateDict& state) {
  const detail::OrdinaryThread ordinary(inner());
  impl_->step().params().shard("load_state_dict");
  detail::StateReader reader(state, "load_state_dict");
  impl_->prepare_load(reader)();
}

std::int64_t AMPOptimizer::skipped_steps() const {
  return impl_->joined_step().scale().snapshot().state.skipped_steps;
}
std::vector<std::string> AMPOptimizer::last_overflow() const {
  return detail::impl_of(scaler()).last_overflow();
}
void AMPOptimizer::watch_precision(std::int64_t interval) {
  require(interval >= 1, "watch_precision: interval is ", interval, "; it must be at least 1");
  impl_->step().precision().emplace(interval);
}
PrecisionReport AMPOptimizer::precision_report() const { return impl_->precision_report(); }

GradScaler& AMPOptimizer::scaler() const { return impl_->scaler(); }
torch::optim::Optimizer& AMPOptimizer::inner() const { return impl_->step().optimizer(); }

void add_param_group(const AMPOptimizer& optimizer, const ParamGroup& group) {
  add_param_group(optimizer.inner(), group);
}

bool StepResult::stepped() const { return decision_ && !skipped(); }
bool StepResult::skipped() const {
  return decision_ && decision_->get<kernels::StepDecision>().found_inf;
}
double StepResult::grad_norm() const {
  return decision_ ? decision_->get<kernels::StepDecision>().grad_norm : 0;
}

}  // namespace ampengine
