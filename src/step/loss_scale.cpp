#include "step/loss_scale.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <iomanip>
#include <utility>

#include "base/log.h"
#include "hooks/backward_graph.h"
#include "hooks/leaves.h"
#include "hooks/widening_scope.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

void fields(const auto& visit, LossScaleSnapshot& snapshot) {
  kernels::LossScaleOptions& options = snapshot.options;
  visit("growth_factor", options.growth_factor);
  visit("backoff_factor", options.backoff_factor);
  visit("growth_interval", options.growth_interval);
  visit("hysteresis", options.hysteresis);
  visit("min_scale", options.min_scale);
  visit("max_scale", options.max_scale);
  visit("dynamic", options.dynamic);
  visit("enabled", snapshot.enabled);
  visit("max_skipped_steps", snapshot.max_skipped_steps);
  visit("clean_steps", snapshot.state.clean_steps);
  visit("overflows_since_growth", snapshot.state.overflows_since_growth);
  visit("stuck_steps", snapshot.state.stuck_steps);
  visit("skipped_steps", snapshot.state.skipped_steps);
}

}  // namespace

void LossScaleSnapshot::check(double scale, const char* call) const {
  const auto check_scale = [&](const char* name, double value) {
    require(value >= 0x1p-126 && value <= 0x1p127, call, ": ", name, " is ", value,
            "; it must be from 2^-126 to 2^127");
  };
  check_scale("init_scale", scale);
  check_scale("min_scale", options.min_scale);
  check_scale("max_scale", options.max_scale);
  // The scale is an fp32 number, so it is held to the fp32 values of its bounds.
  const bool in_bounds = static_cast<float>(options.min_scale) <= static_cast<float>(scale) &&
                         static_cast<float>(scale) <= static_cast<float>(options.max_scale);
  require(in_bounds || !options.dynamic, call, ": the scale is ", scale,
          "; it must be from min_scale (", options.min_scale, ") to max_scale (", options.max_scale,
          ")");
  require(options.growth_factor > 1 && std::isfinite(options.growth_factor), call,
          ": growth_factor is ", options.growth_factor, "; it must be finite and above 1");
  require(options.backoff_factor > 0 && options.backoff_factor < 1, call, ": backoff_factor is ",
          options.backoff_factor, "; it must be above 0 and below 1");
  const auto check_count = [&](const char* name, std::int64_t value) {
    require(value >= 1, call, ": ", name, " is ", value, "; it must be at least 1");
  };
  check_count("growth_interval", options.growth_interval);
  check_count("hysteresis", options.hysteresis);
  check_count("max_skipped_steps", max_skipped_steps);
}

void LossScaleSnapshot::write(const std::string& prefix, StateDict& to) const {
  const auto put = [&](const char* name, auto value) {
    to.scalars[prefix + name] = static_cast<double>(value);
  };
  LossScaleSnapshot copy = *this;
  put("scale", state.scale);
  fields(put, copy);
}

LossScaleSnapshot LossScaleSnapshot::after_loading(const std::string& prefix,
                                                   StateReader& from) const {
  LossScaleSnapshot saved;
  double scale = 0;
  from.read(prefix + "scale", scale);
  fields([&](const char* name, auto& value) { from.read(prefix + name, value); }, saved);
  saved.check(scale, from.call());
  saved.state.scale = static_cast<float>(scale);
  if (saved.enabled && enabled) return saved;

  // A run may go on in another precision, where the old scale means nothing.
  LossScaleSnapshot result = *this;
  result.state.skipped_steps = saved.state.skipped_steps;
  result.state.stuck_steps = saved.enabled == enabled ? saved.state.stuck_steps : 0;
  return result;
}

LossScale::LossScale(const LossScaleSnapshot& start)
    : start_(start), state_(start.state), options_(start.options), never_used_(start.enabled) {}

at::Tensor LossScale::scale(const at::Tensor& loss, GradientOwner* caller) {
  require(loss.defined() && loss.is_floating_point(),
          "scale: the loss is undefined or not of a floating type; pass the criterion's result");
  never_used_ = false;
  in_use_ = true;
  if (!enabled() && !serves_wrapper_) return loss;
  watch_backward_passes();
  LossMark mark{.scaler = serves_wrapper_ ? this : nullptr, .version = version_, .caller = caller};
  if (enabled()) {
    if (device().is_cpu() && loss.is_cuda() && backend_for(loss.device()) != nullptr)
      state_.on(loss.device());
    // Backward keeps this factor. A view would be changed under it by the next update.
    const at::Tensor view = state_.bytes().narrow(0, 0, sizeof(float)).view(at::kFloat).squeeze();
    mark.scale = view.to(device().is_cpu() ? device() : loss.device(), at::kFloat,
                         /*non_blocking=*/false, /*copy=*/true);
  }
  // So that its node extends the forward's recorded range, and each step does not start a new one.
  const auto leave =
      c10::make_scope_exit([outer = enter_widening(/*on=*/true)] { leave_widening(outer); });
  at::Tensor scaled =
      enabled() ? loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat)).mul(mark.scale)
                : loss.alias();
  mark_loss(scaled, std::make_shared<LossMark>(std::move(mark)));
  return scaled;
}

void LossScale::serve_wrapper() {
  require<std::logic_error>(!stays_on_gradients() || !in_use_,
                            "scaler(): the new scaler is in the middle of a step; assign it after "
                            "its update()");
  serves_wrapper_ = true;
}

void LossScale::require_used(const std::vector<at::Tensor>& weights) const {
  if (!never_used_ || serves_wrapper_) return;
  // Gradients that are set by hand are the caller's to scale.
  const auto is_from_backward = [](const at::Tensor& weight) {
    return weight.grad().defined() && was_in_graph(weight);
  };
  require<std::logic_error>(
      std::ranges::none_of(weights, is_from_backward),
      "GradScaler: the gradients would be divided by the loss scale, but no loss was scaled; call "
      "scaler.scale(loss).backward(), not loss.backward(). Optimizers that share a loss must share "
      "one GradScaler");
}

std::int64_t LossScale::update(bool scanned) {
  in_use_ = false;
  if (!scanned) return 0;
  ++version_;
  const c10::Device here = device();
  const c10::DeviceGuard guard(here);
  backend_or_host(here).update_scale(state_.on(here), options_.on(here), current_stream(here));
  if (is_capturing(here)) return 0;
  log_scales();
  return stuck_steps();
}

void LossScale::log_scales() {
  if (!logged_scale_) return;
  unlogged_.emplace_back(state_.bytes());
  while (!unlogged_.empty() && unlogged_.front().ready()) {
    const float scale = unlogged_.front().get<kernels::LossScaleState>().scale;
    unlogged_.pop_front();
    const float before = std::exchange(*logged_scale_, scale);
    if (scale == before) continue;
    announce(c10::str(
        scale < before ? "a gradient overflowed, and the loss scale falls" : "the loss scale grows",
        " from ", std::setprecision(10), before, " to ", scale));
  }
}

// On a GPU this first looks at a copy that an earlier step started, so that it need not wait.
std::int64_t LossScale::stuck_steps() {
  if (!earlier_state_) earlier_state_.emplace(state_.bytes());
  if (!earlier_state_->ready()) return 0;
  const auto seen = earlier_state_->get<kernels::LossScaleState>();
  earlier_state_.reset();
  if (device().is_cuda()) earlier_state_.emplace(state_.bytes());
  if (seen.stuck_steps < start_.max_skipped_steps) return 0;
  const std::int64_t now = state_.read().stuck_steps;
  return now < start_.max_skipped_steps ? 0 : now;
}

LossScaleSnapshot LossScale::snapshot() const {
  LossScaleSnapshot present = start_;
  present.state = state_.read();
  return present;
}

void LossScale::restore(const LossScaleSnapshot& snapshot) {
  state_.write(snapshot.state);
  options_.write(snapshot.options);
  start_ = snapshot;
  ++version_;
  unlogged_.clear();
  if (logged_scale_) logged_scale_ = snapshot.state.scale;
  earlier_state_.reset();
}

}  // namespace ampengine::detail
