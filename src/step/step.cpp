// The training step, in the order of its calls. Five parts do the work:
// - `params_` owns each parameter, with its master, average, shard and overflow count.
// - `grads_` knows what `.grad` holds, the accumulation window and the phase.
// - `reducer_` averages over the ranks.
// - `updater_` scans the gradients, decides whether to skip, and applies the optimizer.
// - `checks_` refuses what has no right result, before anything has changed.
#include "step/step.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "ampengine/diagnostics/profiler.h"
#include "base/log.h"
#include "hooks/dispatch.h"
#include "optim/joined.h"
#include "optim/param_groups.h"
#include "runtime/devices.h"

namespace ampengine::detail {

void Step::zero_grad(bool set_to_none) {
  params_.refresh("zero_grad");
  const bool ends_update = !grads_.is_open();
  const bool clears = ends_update || grads_.has_outside_pass();
  grads_.zero(set_to_none);
  if (clears) checks_.after_clearing();
  if (ends_update) reducer_->reset();
  reducer_->after_write();
}

void Step::backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph) {
  const NoAutocast no_autocast;
  const ProfileScope profile("backward");
  params_.refresh("backward");
  checks_.before_backward(loss, weight);
  if (grads_.phase() == Phase::kClosed) reducer_->reset();  // the last update threw
  grads_.begin_backward(weight);
  if (weight != 0) {  // the loss of a batch of no tokens is NaN, and must add nothing
    const std::vector<GradientMark> before = mark_gradients(weights());
    try {
      const c10::AutoGradMode enable_grad(true);
      reducer_->backward(scale_->scale(loss, this), weight, retain_graph);
    } catch (...) {
      recover_from_failed_pass(before);
      throw;
    }
    checks_.after_backward(loss, [](const at::Tensor& each) { return each.grad().defined(); });
  }
  grads_.end_backward(weight);
  reducer_->after_backward();
}

// These three are called for every pass that reaches the parameters; see backward_pass.h.
Blend Step::begin_pass(PassKind kind) {
  checks_.before_pass(kind, scale_->enabled());
  return grads_.begin_pass(kind);
}

at::Tensor Step::find_overflow() {
  if (capture() != 0) return {};  // on a GPU the pass has seen every gradient by itself
  const at::Tensor before = grads_.noted().bytes().view(at::kFloat).clone();
  updater_.check(decision_for(kernels::Purpose::kNote));
  const at::Tensor after = grads_.noted().bytes().view(at::kFloat);
  return after.gt(before.is_cpu() ? before.squeeze() : before).squeeze();
}

void Step::end_pass(PassKind kind, const at::Tensor& overflowed) {
  grads_.end_pass(kind, overflowed);
  checks_.after_pass();
  if (kind != PassKind::kOwnBackward) reducer_->after_write();
}

// What a pass has added cannot be taken out again, and a second try would add it twice.
void Step::recover_from_failed_pass(const std::vector<GradientMark>& before) {
  if (std::ranges::all_of(before, &GradientMark::unchanged) &&
      mark_gradients(weights()).size() == before.size()) {
    grads_.cancel_backward();
    return;
  }
  const bool loses_others = !before.empty() || grads_.is_started();
  grads_.drop(/*keeps_window=*/reducer_->has_replicas());  // they end it at the same batch
  checks_.after_clearing();
  reducer_->reset();
  if (!loses_others) return;
  log(LogLevel::kWarning,
      c10::str("backward: it failed half-way, so all gradients since the last update are dropped",
               grads_.length() > 1 ? ", with the accumulation window's earlier batches" : ""));
}

void Step::unscale() {
  const ProfileScope profile("unscale");
  params_.refresh("unscale_");
  const bool with_batch = checks_.before_unscale(capture());
  close(with_batch, Reducer::Reader::kUser);
  check_and_unscale();
}

// The update that follows skips if this finds an overflow, whatever is done to the gradients
// between. Only those of a `GradScaler` alone still have a scale to take off.
void Step::check_and_unscale() {
  scanned_ = updater_.check(decision_for(kernels::Purpose::kUnscale)) || scanned_;
  grads_.after_unscaling();
}

StepResult Step::step(const std::function<at::Tensor()>& closure) {
  require(closure || !is_lbfgs(*optimizer_), "step: LBFGS needs a closure; call step(closure)");
  const at::Tensor loss = closure ? closure() : at::Tensor();
  params_.refresh("step");
  checks_.before_step(capture());
  if (!grads_.next_step_updates()) {
    grads_.end_batch();
    checks_.after_change();
    reducer_->after_write();
    return {StepResult(), loss};
  }
  if (!is_lbfgs(*optimizer_)) return {update(/*with_batch=*/true), loss};
  const auto evaluate_again = [&] {
    grads_.reset();
    return closure();
  };
  return {update(/*with_batch=*/true, {evaluate_again, loss}), loss};
}

StepResult Step::flush() {
  if ((!grads_.is_started() && !reducer_->has_replicas()) || is_lbfgs(*optimizer_)) return {};
  params_.refresh("flush");
  checks_.before_flush();
  return update(/*with_batch=*/grads_.phase() != Phase::kIdle);
}

// Ends the accumulation window, and completes the mean over the ranks.
bool Step::close(bool with_batch, Reducer::Reader reader) {
  const NoAutocast no_autocast;
  scale_->require_used(weights());
  checks_.before_closing(capture(), reducer_->with_other_ranks());
  std::optional<PrecisionWatch>& precision = checks_.precision;
  const bool may_sample = precision && grads_.phase() < Phase::kClosed && capture() == 0;
  if (may_sample && precision->samples_next())
    reader = std::max(reader, Reducer::Reader::kPrecisionReport);
  if (!reducer_->finish(with_batch, reader)) return false;
  if (may_sample && precision->is_due()) precision->sample(weights());
  return true;
}

StepResult Step::update(bool with_batch, const Updater::Closure& closure) {
  const ProfileScope profile("step");
  if (!close(with_batch, Reducer::Reader::kNone)) {
    zero_grad(/*set_to_none=*/false);
    return {};
  }
  checks_.before_update(capture());
  require_replayable(*optimizer_, weights());
  auto note_failure = c10::make_scope_exit([&] { grads_.after_failed_update(); });
  if (!updates_in_one_pass(*optimizer_) && decision_for(kernels::Purpose::kUpdate).scaled)
    check_and_unscale();  // only a fused optimizer unscales as it reads

  DecisionOptions options = decision_for(kernels::Purpose::kUpdate);
  options.max_norm = options_.max_norm.value_or(HUGE_VAL);
  options.schedule = &schedule_;
  reducer_->prepare_update(options);
  result_ = updater_.update(options, closure);
  // On a GPU one rank's host may know of a skip and another's not yet, so there all publish.
  if (result_ && !(scale_->device().is_cpu() && known_to_skip())) reducer_->publish();
  return end_update(result_);
}

StepResult Step::end_update(std::shared_ptr<const Readback> decision) {
  result_ = std::move(decision);
  scanned_ = scanned_ || result_ != nullptr;
  const bool was_weighted = grads_.weighted().value_or(false);
  grads_.after_update();
  checks_.after_update(was_weighted);
  reducer_->reset();
  reducer_->after_write();
  return StepResult(result_);
}

void Step::reset() {
  if (grads_.phase() >= Phase::kUnscaled) {
    if (grads_.phase() != Phase::kDone) reducer_->reset();
    grads_.reset();
  }
  scanned_ = false;
  result_.reset();
}

DecisionOptions Step::decision_for(kernels::Purpose purpose) {
  captured_ = captured_ || capture() != 0;
  return {.scaler = &scale_->state(),
          .noted = &grads_.noted(),
          .purpose = purpose,
          .scaled = scale_->stays_on_gradients() && grads_.phase() < Phase::kUnscaled};
}

std::uint64_t Step::capture() const {
  return scale_->device().is_cuda() ? capture_id(scale_->device())
                                    : capture_of_first_gpu(weights());
}

bool Step::known_to_skip() const {
  return result_ && result_->ready() && result_->get<kernels::StepDecision>().found_inf;
}

}  // namespace ampengine::detail
