#include "optim/pipeline.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/require.h"
#include "optim/fused_options.h"
#include "runtime/devices.h"

namespace ampengine {

bool StepResult::stepped() const { return decision_ && !skipped(); }
bool StepResult::skipped() const {
  return decision_ && decision_->get<kernels::StepDecision>().found_inf;
}
double StepResult::grad_norm() const {
  return decision_ ? decision_->get<kernels::StepDecision>().grad_norm : 0;
}

namespace detail {
namespace {

/// Of the CUDA graph capture on the GPU that decides the step, or 0.
std::uint64_t capture_of(const std::vector<at::Tensor>& parameters, const StepSettings& settings) {
  if (settings.scaler != nullptr && settings.scaler->device().is_cuda())
    return capture_id(settings.scaler->device());
  const auto on_gpu = std::ranges::find_if(parameters, &at::Tensor::is_cuda);
  return on_gpu != parameters.end() ? capture_id(on_gpu->device()) : 0;
}

}  // namespace

void Pipeline::require_replayable(const torch::optim::Optimizer& optimizer,
                                  const StepSettings& settings) const {
  const std::uint64_t capture = capture_of(parameters(), settings);
  require<std::logic_error>(
      !unscaled_ || capture == unscale_capture_,
      "step: only one of unscale_() and step() is in a CUDA graph, whose replays the other would "
      "know nothing of; capture both or neither");
  if (capture == 0) return;
  require<std::logic_error>(
      is_fused(optimizer),
      "step: a stock optimizer waits for the GPU, so it cannot be captured in "
      "a CUDA graph; use one of get_optimizer's");
  const auto captured = [&](const at::Tensor& parameter) {
    return !parameter.grad().defined() || capture_id(parameter.device()) == capture;
  };
  require<std::logic_error>(std::ranges::all_of(parameters(), captured),
                            "step: a CUDA graph is being captured, and would replay only the part "
                            "of the step that is on its GPU; put all parameters there");
}

bool Pipeline::load(ParamTable& table, StepTensors& tensors, const StepSettings& settings) const {
  if (tensors.params.empty() && !settings.across_ranks) return false;
  if (settings.across_ranks) tensors.share_among_ranks(parameters());
  table.load(tensors);
  return true;
}

void Pipeline::decide(ParamTable& table, const StepSettings& settings, double lamb_max_norm) {
  // A scale that has reached a GPU stays there, so that several optimizers do not pull it about.
  const bool settled = settings.scaler != nullptr && settings.scaler->device().is_cuda();
  const c10::Device home = settled ? settings.scaler->device() : table.decision_device();
  captured_ = captured_ || is_capturing(home);

  kernels::DecisionInputs inputs{.decision = decision_.on(home),
                                 .max_norm = settings.max_norm.value_or(HUGE_VAL),
                                 .max_grad_norm = lamb_max_norm,
                                 .divisor = settings.divisor,
                                 .already_unscaled = unscaled_,
                                 .keep_found_inf = unscale_scanned_};
  if (settings.scaler != nullptr) inputs.scaler = settings.scaler->on(home);
  if (settings.schedule != nullptr) {
    inputs.schedule = settings.schedule->rule.on(home);
    inputs.position = settings.schedule->position.on(home);
  }
  table.scan_and_decide(inputs, home, settings.across_ranks);
  if (settings.scaler != nullptr) table.count_overflows(decision_);
}

void Pipeline::unscale(torch::optim::Optimizer& optimizer, const StepSettings& settings) {
  const c10::NoGradGuard no_grad;
  parameters_.refresh(optimizer, "unscale_");
  if (settings.masters != nullptr) widen_gradients(parameters());
  StepTensors tensors = gather_gradients(parameters(), Access::kWrite, "unscale_");
  if (load(unscale_batches_, tensors, settings)) {
    decide(unscale_batches_, settings, HUGE_VAL);
    unscale_batches_.multiply(decision_);
    tensors.finish_writing();
    unscale_scanned_ = true;
  }
  unscale_capture_ = capture_of(parameters(), settings);
  unscaled_ = true;
}

StepResult Pipeline::step(torch::optim::Optimizer& optimizer, const StepSettings& settings) {
  parameters_.refresh(optimizer, "step");
  require_replayable(optimizer, settings);
  result_.reset();
  if (is_fused(optimizer)) {
    step_fused(optimizer, settings);
  } else {
    step_stock(optimizer, settings);
  }
  return StepResult(result_);
}

void Pipeline::step_fused(torch::optim::Optimizer& optimizer, const StepSettings& settings) {
  const c10::NoGradGuard no_grad;
  StepTensors tensors = gather_for_update(optimizer, settings.masters, "step");
  if (!load(step_batches_, tensors, settings)) return;
  const FusedOptions& options = fused_options(optimizer.param_groups().front(), "step");
  if (settings.scaler != nullptr || options.max_grad_norm() != HUGE_VAL) {
    decide(step_batches_, settings, options.max_grad_norm());
    step_scanned_ = true;
    step_batches_.update(decision_);
  } else {
    // An optimizer on its own that does not clip has nothing to learn from a scan.
    go_ahead_.on(step_batches_.decision_device());
    step_batches_.update(go_ahead_);
  }
  tensors.finish_writing();
  if (settings.scaler != nullptr) result_ = std::make_shared<Readback>(decision_.bytes());
}

void Pipeline::end_round() {
  unscale_capture_ = 0;
  unscaled_ = false;
  unscale_scanned_ = false;
  step_scanned_ = false;
  result_.reset();
}

bool Pipeline::known_to_skip() const {
  return result_ && result_->ready() && result_->get<kernels::StepDecision>().found_inf;
}

void Pipeline::forget_overflows() {
  unscale_batches_.forget_overflows();
  step_batches_.forget_overflows();
}

std::vector<kernels::OverflowCount> Pipeline::blame() const {
  std::vector<kernels::OverflowCount> sum(parameters().size());
  unscale_batches_.add_overflows(sum);
  step_batches_.add_overflows(sum);
  return sum;
}

}  // namespace detail
}  // namespace ampengine
