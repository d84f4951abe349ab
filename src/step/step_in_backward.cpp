// `Step`'s calls with `update_in_backward`, where `backward` updates and `step` only reports.
#include <c10/core/GradMode.h>

#include "base/log.h"
#include "hooks/dispatch.h"
#include "hooks/gradient_hooks.h"
#include "step/step.h"

namespace ampengine::detail {

void Step::start_updating_in_backward(const LossScale& scale, const char* call) {
  require(!options_.max_norm, call,
          ": update_in_backward cannot go with clipping, which needs the norm of all gradients "
          "before the first update; set clip_grad_norm to 0");
  require(window_.length() == 1, call,
          ": update_in_backward cannot go with accumulation, as it keeps no gradient; set "
          "accumulation_steps to 1");
  require(!with_other_ranks_, call,
          ": update_in_backward cannot go with several ranks; use data_parallel.shard_state, or "
          "turn data_parallel.enabled off");
  BackwardUpdate::require_possible(*optimizer_, scale, call);
  in_backward_ = std::make_unique<BackwardUpdate>();
}

BackwardUpdate::Parts Step::parts_with(LossScale& scale) {
  return {.optimizer = &*optimizer_,
          .scale = &scale,
          .schedule = &schedule_,
          .masters = masters(),
          .average = average_ ? &*average_ : nullptr,
          .precision = precision_ ? &*precision_ : nullptr};
}

void Step::require_no_update_begun(const char* call) const {
  require<std::logic_error>(!in_backward_ || phase_ == Phase::kIdle, call,
                            ": with update_in_backward, the last backward() has already updated "
                            "the weights; call step() after each backward()");
}

void Step::backward_and_update(LossScale& scale, const at::Tensor& loss,
                               std::optional<double> weight, bool retain_graph) {
  require_no_update_begun("backward");
  require(!retain_graph,
          "backward: update_in_backward changes the weights that a retained graph would need; add "
          "the losses up, and run one backward pass");
  // The mean over a single batch does not depend on its weight, unless that is 0.
  const bool counts = Window(*optimizer_, 1).begin_backward(weight) != 0;
  in_backward_->begin(parts_with(scale), "backward");
  parameters_.refresh(*optimizer_, "backward");
  if (counts) {
    sum_shared_gradients_in_fp32(loss);
    const GradientScale::ScaledBackward is_scaled;
    try {
      in_backward_->backward(parts_with(scale), loss);
    } catch (...) {
      optimizer_->zero_grad();
      if (in_backward_->reached_any())
        log(LogLevel::kWarning,
            "backward: it failed half-way, when update_in_backward had updated some of the "
            "weights");
      throw;
    }
  }
  phase_ = Phase::kBackward;
  if (!counts) return;
  if (!in_backward_->reached_any()) gradients_.after_backward(*optimizer_, /*scaled=*/false);
  if (model_watch_)
    model_watch_->after_backward(parameters(), loss, [&](const at::Tensor& parameter) {
      return in_backward_->reached(parameter);
    });
}

StepResult Step::finish_update_in_backward(LossScale& scale) {
  const NoAutocast no_autocast;
  const c10::NoGradGuard no_grad;
  if (phase_ == Phase::kIdle) {
    in_backward_->begin(parts_with(scale), "step");
    parameters_.refresh(*optimizer_, "step");
    phase_ = Phase::kBackward;
  }
  scanned_ = in_backward_->finish(parts_with(scale), decision_);
  result_ = scanned_ ? std::make_shared<Readback>(decision_.bytes()) : nullptr;
  phase_ = Phase::kDone;
  return StepResult(result_);
}

}  // namespace ampengine::detail
