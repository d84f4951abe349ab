#include "ampengine/amp/grad_scaler.h"

#include "amp/scaler.h"

namespace ampengine {

GradScaler::GradScaler(const GradScalerOptions& options)
    : scaler_(std::make_shared<detail::Scaler>(detail::initial_scaler(options))) {}

at::Tensor GradScaler::scale(const at::Tensor& loss) { return scaler_->scale(loss); }
void GradScaler::unscale_(const detail::OptimizerRef& optimizer) {
  scaler_->unscale(*optimizer, {});
}
StepResult GradScaler::step(const detail::OptimizerRef& optimizer) {
  return scaler_->step(*optimizer, {.exact_clipping = !scaler_->enabled()});
}
void GradScaler::update() { scaler_->update(); }

double GradScaler::get_scale() const { return scaler_->snapshot().state.scale; }
bool GradScaler::is_enabled() const { return scaler_->enabled(); }

StateDict GradScaler::state_dict() const {
  StateDict state;
  detail::write_scaler(scaler_->snapshot(), "", state);
  return state;
}

void GradScaler::load_state_dict(const StateDict& state) {
  scaler_->require_between_rounds("load_state_dict");
  scaler_->require_outside_window("load_state_dict");
  detail::StateReader reader(state, "load_state_dict");
  const detail::ScalerSnapshot loaded = detail::read_scaler(scaler_->snapshot(), "", reader);
  reader.require_all_read();
  scaler_->restore(loaded);
}

detail::Scaler& detail::engine_of(const GradScaler& scaler) { return *scaler.scaler_; }

}  // namespace ampengine
