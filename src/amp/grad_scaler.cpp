#include "ampengine/amp/grad_scaler.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>

#include "amp/optimizer_link.h"
#include "amp/wrappers.h"
#include "hooks/thread_modes.h"

namespace ampengine {
namespace detail {
namespace {

LossScaleSnapshot initial_scale(const GradScalerOptions& options) {
  LossScaleSnapshot start{.options = {.growth_factor = options.growth_factor,
                                      .backoff_factor = options.backoff_factor,
                                      .min_scale = options.min_scale,
                                      .max_scale = options.max_scale,
                                      .growth_interval = options.growth_interval.value_or(2000),
                                      .hysteresis = options.hysteresis.value_or(1),
                                      .dynamic = options.dynamic},
                          .max_skipped_steps = options.max_skipped_steps,
                          .enabled = options.enabled.value_or(true),
                          .state = {}};
  start.check(options.init_scale, "GradScaler");
  start.options.dynamic = options.dynamic && start.enabled;
  if (start.enabled) start.state.scale = static_cast<float>(options.init_scale);
  return start;
}

/// Whether the step has used the present loss scale, which must then be updated before the next.
bool uses_scale(const Step& step) { return step.phase() >= Phase::kUnscaled; }

std::string listed(std::vector<std::string> names) {
  constexpr std::size_t kMostNamed = 12;
  if (names.empty()) return "another rank, or of a tensor that is not this optimizer's,";
  const std::size_t count = names.size();
  names.resize(std::min(count, kMostNamed));
  return c10::Join(", ", names) +
         (count > kMostNamed ? c10::str(" and ", count - kMostNamed, " more") : "");
}

}  // namespace

GradScalerImpl::GradScalerImpl(const GradScalerOptions& options)
    : scale(std::make_shared<LossScale>(initial_scale(options))) {}

Step& GradScalerImpl::step_of(torch::optim::Optimizer& optimizer, const char* call) {
  if (AMPOptimizerImpl* wrapper = wrapper_of(optimizer)) wrapper->joined_step();
  if (!steps.contains(&optimizer))
    steps.emplace(&optimizer,
                  std::make_shared<Step>(optimizer, StepOptions(), scale, nullptr, call));
  return *steps[&optimizer];
}

void GradScalerImpl::drop_failed_steps() const {
  for (const auto& [optimizer, step] : steps) {
    if (step->phase() == Phase::kFailed) step->reset();
  }
}

void GradScalerImpl::update() {
  require<std::logic_error>(
      std::ranges::any_of(steps, [](auto& item) { return uses_scale(*item.second); }),
      "update: no optimizer was stepped since the last update; call step() "
      "first");
  const auto end_steps = c10::make_scope_exit([&] {
    std::erase_if(steps, [](const auto& item) {
      return item.second.use_count() == 1 && !uses_scale(*item.second) && !item.second->captured();
    });
    for (const auto& [optimizer, step] : steps) step->reset();
  });
  const std::int64_t stuck =
      scale->update(std::ranges::any_of(steps, [](auto& item) { return item.second->scanned(); }));
  if (stuck == 0) return;
  const char* kind =
      scale->snapshot().options.dynamic ? "the loss scale at its floor" : "a constant loss scale";
  throw std::runtime_error(c10::str(
      "step: ", stuck, " steps in a row were skipped, with ",
      scale->enabled() ? kind : "no loss scale", "; the gradients of ", listed(last_overflow()),
      " are not finite. Look for NaN in the data or the loss, or lower the learning rate"));
}

std::vector<std::string> GradScalerImpl::last_overflow() const {
  const std::int64_t last = scale->snapshot().state.skipped_steps;
  if (last == 0) return {};
  std::unordered_map<const void*, std::string> known;
  if (model) {
    for (const auto& item : model->named_parameters())
      known.emplace(item.value().unsafeGetTensorImpl(), item.key());
  }
  std::vector<std::string> names;
  for (const auto& [optimizer, step] : steps) {
    for (std::size_t i = 0; i < step->weights().size(); ++i) {
      if (step->params().params()[i]->overflows().last_skip != last) continue;
      const at::Tensor& parameter = step->weights()[i];
      const std::string& name = known[parameter.unsafeGetTensorImpl()];
      names.push_back(name.empty() ? c10::str("parameter ", i, " ", parameter.sizes()) : name);
    }
  }
  return names;
}

void GradScalerImpl::require_between_steps(const char* call) const {
  for (const auto& [optimizer, step] : steps) {
    require<std::logic_error>(!uses_scale(*step), call,
                              ": called in the middle of a step; finish the step, and the scale's "
                              "update, first");
  }
}

void GradScalerImpl::restore(const LossScaleSnapshot& snapshot) {
  scale->restore(snapshot);
  for (const auto& [optimizer, step] : steps) {
    for (const auto& param : step->params().params()) param->forget_overflows();
  }
}

GradScalerImpl& impl_of(const GradScaler& scaler) { return *scaler.impl_; }

}  // namespace detail

GradScaler::GradScaler(const GradScalerOptions& options)
    : impl_(std::make_shared<detail::GradScalerImpl>(options)) {}

GradScaler& GradScaler::operator=(const GradScaler& other) {
  if (this == &other) return *this;
  if (in_wrapper_) other.impl_->scale->serve_wrapper();
  impl_ = other.impl_;
  return *this;
}

at::Tensor GradScaler::scale(const at::Tensor& loss) {
  if (is_enabled()) detail::refuse_tracing("scale");
  const detail::OrdinaryThread ordinary;
  at::Tensor scaled = impl_->scale->scale(loss);
  impl_->drop_failed_steps();
  return scaled;
}
void GradScaler::unscale_(const detail::OptimizerRef& optimizer) {
  const detail::TrainingCall call("unscale_", *optimizer);
  impl_->step_of(*optimizer, "unscale_").unscale();
}
StepResult GradScaler::step(const detail::OptimizerRef& optimizer) {
  const detail::TrainingCall call("step", *optimizer);
  return impl_->step_of(*optimizer, "step").step(nullptr);
}
void GradScaler::update() {
  const detail::OrdinaryThread ordinary;
  impl_->update();
}

double GradScaler::get_scale() const { return impl_->scale->snapshot().state.scale; }
bool GradScaler::is_enabled() const { return impl_->scale->enabled(); }

StateDict GradScaler::state_dict() const {
  StateDict state;
  impl_->scale->snapshot().write("", state);
  return state;
}

void GradScaler::load_state_dict(const StateDict& state) {
  const detail::OrdinaryThread ordinary;
  impl_->require_between_steps("load_state_dict");
  detail::StateReader reader(state, "load_state_dict");
  const detail::LossScaleSnapshot loaded = impl_->scale->snapshot().after_loading("", reader);
  reader.require_all_read();
  impl_->restore(loaded);
}

}  // namespace ampengine
