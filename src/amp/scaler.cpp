#include "amp/scaler.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iomanip>
#include <utility>

#include "base/log.h"
#include "runtime/devices.h"

namespace ampengine::detail {

Scaler::Scaler(const ScalerSnapshot& start)
    : config_(start.config),
      state_(start.state),
      rule_(start.config.rule),
      expects_scaled_loss_(start.config.enabled) {}

at::Tensor Scaler::scale(const at::Tensor& loss) {
  require(loss.defined() && loss.is_floating_point(),
          "scale: the loss is undefined or not of a floating type; pass the criterion's result");
  expects_scaled_loss_ = false;
  scaled_this_round_ = true;
  for (auto& [key, record] : records_) {
    // A new loss after a failed step means a new batch, whose gradients are scaled.
    if (std::exchange(record.failed, false)) record.pipeline.end_round();
  }
  if (!enabled()) return loss;
  if (state_.device().is_cpu() && loss.is_cuda() && backend_for(loss.device()) != nullptr) {
    state_.on(loss.device());
  }
  at::Tensor factor = state_.bytes().narrow(0, 0, sizeof(float)).view(at::kFloat).squeeze();
  // Backward keeps this factor. A view would be changed under it by the next update.
  factor = factor.is_cpu() ? factor.clone() : factor.to(loss.device(), at::kFloat, false, true);
  return loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat)).mul(factor);
}

Scaler::Record& Scaler::record_for(const torch::optim::Optimizer& optimizer, const char* call) {
  if (owner_ != &optimizer) require_outside_window(call);
  require<std::logic_error>(
      owner_ == nullptr || owner_ == &optimizer || scaled_this_round_ || !enabled(), call,
      ": this scaler's AMPOptimizer has already stepped and changed the scale; step other "
      "optimizers first, or use a GradScaler of its own for all of them");
  return records_[&optimizer];
}

void Scaler::unscale(torch::optim::Optimizer& optimizer, StepSettings settings) {
  Record& record = record_for(optimizer, "unscale_");
  require<std::logic_error>(!record.stepped, "unscale_: called after step(); call it before");
  require<std::logic_error>(!record.pipeline.unscaled(),
                            "unscale_: this optimizer's gradients are already unscaled; call it at "
                            "most once between two updates of the scale");
  settings.scaler = &state_;
  record.pipeline.unscale(optimizer, settings);
}

StepResult Scaler::step(torch::optim::Optimizer& optimizer, StepSettings settings) {
  Record& record = record_for(optimizer, "step");
  require<std::logic_error>(!record.stepped,
                            "step: this optimizer was already stepped; call update() first");
  settings.scaler = &state_;
  StepResult result;
  try {
    result = record.pipeline.step(optimizer, settings);
  } catch (...) {
    record.failed = true;
    throw;
  }
  record.failed = false;
  record.stepped = true;
  if (record.pipeline.scanned() && std::exchange(expects_scaled_loss_, false)) {
    log(LogLevel::kWarning,
        "step: the gradients were divided by the loss scale, but no loss was scaled; call "
        "optimizer.backward(loss) or scaler.scale(loss).backward(), not loss.backward(). "
        "Optimizers that share a loss must share one GradScaler");
  }
  return result;
}

void Scaler::update() {
  require<std::logic_error>(any_in_round(),
                            "update: no optimizer was stepped since the last update; call step() "
                            "first");
  const auto end_round = c10::make_scope_exit([&] {
    scaled_this_round_ = false;
    std::erase_if(records_, [](const auto& item) {
      return !item.second.in_round() && !item.second.pipeline.captured();
    });
    for (auto& [key, record] : records_) {
      record.stepped = false;
      record.failed = false;
      record.pipeline.end_round();
    }
  });
  const auto scanned = [](const auto& item) { return item.second.pipeline.scanned(); };
  if (std::ranges::none_of(records_, scanned)) return;

  const c10::Device home = state_.device();
  const c10::DeviceGuard guard(home);
  backend_or_host(home).update_scale(state_.on(home), rule_.on(home), current_stream(home));
  if (is_capturing(home)) return;
  log_scales();
  check_progress();
}

void Scaler::log_scales() {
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

// On a GPU this looks at a copy that an earlier step started, so that it need not wait.
void Scaler::check_progress() {
  if (!progress_) progress_.emplace(state_.bytes());
  if (!progress_->ready()) return;
  const auto seen = progress_->get<kernels::LossScaleState>();
  progress_.reset();
  if (state_.device().is_cuda()) progress_.emplace(state_.bytes());
  if (seen.stuck_steps < config_.max_skipped_steps) return;

  const kernels::LossScaleState now = state_.read();
  if (now.stuck_steps < config_.max_skipped_steps) return;
  const char* scale =
      config_.rule.dynamic ? "the loss scale at its floor" : "a constant loss scale";
  throw std::runtime_error(c10::str(
      "step: ", now.stuck_steps, " steps in a row were skipped, with ",
      enabled() ? scale : "no loss scale", "; the gradients of ", overflowed_names(),
      " are not finite. Look for NaN in the data or the loss, or lower the learning rate"));
}

std::vector<std::string> Scaler::last_overflow() const {
  const std::int64_t last = state_.read().skipped_steps;
  std::vector<std::string> names;
  for (const auto& [key, record] : records_) {
    const std::vector<kernels::OverflowCount> blame = record.pipeline.blame();
    for (std::size_t i = 0; i < blame.size(); ++i) {
      if (last == 0 || blame[i].last_skip != last) continue;
      const at::Tensor& parameter = record.pipeline.parameters()[i];
      const std::string name = namer_ ? namer_(parameter) : "";
      names.push_back(name.empty() ? c10::str("parameter ", i, " ", parameter.sizes()) : name);
    }
  }
  return names;
}

std::string Scaler::overflowed_names() const {
  constexpr std::size_t kMostNamed = 12;
  std::vector<std::string> names = last_overflow();
  if (names.empty()) return "another rank";
  const std::size_t count = names.size();
  names.resize(std::min(count, kMostNamed));
  return c10::Join(", ", names) +
         (count > kMostNamed ? c10::str(" and ", count - kMostNamed, " more") : "");
}

std::vector<kernels::OverflowCount> Scaler::blame(const torch::optim::Optimizer& optimizer) const {
  const auto found = records_.find(&optimizer);
  return found != records_.end() ? found->second.pipeline.blame()
                                 : std::vector<kernels::OverflowCount>();
}

std::uint64_t Scaler::capture_id() const { return detail::capture_id(state_.device()); }

bool Scaler::any_in_round() const {
  return std::ranges::any_of(records_, [](const auto& item) { return item.second.in_round(); });
}

bool Scaler::in_round(const torch::optim::Optimizer& optimizer) const {
  const auto found = records_.find(&optimizer);
  return found != records_.end() && found->second.in_round();
}

bool Scaler::known_to_skip(const torch::optim::Optimizer& optimizer) const {
  const auto found = records_.find(&optimizer);
  return found != records_.end() && found->second.pipeline.known_to_skip();
}

void Scaler::require_between_rounds(const char* call) const {
  require<std::logic_error>(!any_in_round(), call,
                            ": called in the middle of a step; finish the step, and the scale's "
                            "update, first");
}

void Scaler::require_outside_window(const char* call) const {
  require<std::logic_error>(
      !in_window_, call,
      ": this scaler's AMPOptimizer is accumulating or weighting gradients, which works for that "
      "optimizer alone; put all parameters in it, as groups");
}

void Scaler::restore(const ScalerSnapshot& snapshot) {
  state_.write(snapshot.state);
  rule_.write(snapshot.config.rule);
  config_ = snapshot.config;
  unlogged_.clear();
  for (auto& [key, record] : records_) record.pipeline.forget_overflows();
  if (logged_scale_) logged_scale_ = snapshot.state.scale;
  progress_.reset();
}

}  // namespace ampengine::detail
