#include "amp/optimizer_core.h"

#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>
#include <torch/optim/lbfgs.h>

#include "ampengine/diagnostics/profiler.h"
#include "distributed/placement.h"
#include "hooks/dispatch.h"
#include "hooks/shared_gradients.h"
#include "optim/fused_options.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

GradScalerOptions scaler_options(const OptimizerCore::Settings& settings) {
  GradScalerOptions scaler = settings.options.scaler;
  scaler.enabled = scaler.enabled.value_or(settings.dtype == c10::kHalf);
  return scaler;
}

std::string name_in(const torch::nn::Module& model, const at::Tensor& parameter) {
  for (const auto& item : model.named_parameters()) {
    if (item.value().is_same(parameter)) return item.key();
  }
  return {};
}

}  // namespace

OptimizerCore::OptimizerCore(OptimizerRef optimizer, const Settings& settings,
                             std::shared_ptr<torch::nn::Module> model)
    : optimizer_(std::move(optimizer)),
      scaler_(scaler_options(settings)),
      max_norm_(settings.options.max_norm),
      dtype_(settings.dtype),
      window_(*optimizer_, settings.options.accumulation_steps),
      with_other_ranks_(settings.options.data_parallel.enabled && get_world_size() > 1) {
  const char* call = settings.call;
  require(max_norm_.value_or(1) > 0, call, ": max_norm is ", max_norm_.value_or(1),
          "; it must be above 0, or unset for no clipping");
  require(window_.length() >= 1, call, ": accumulation_steps is ", window_.length(),
          "; it must be at least 1");
  require(!is_lbfgs() || !scaler_.is_enabled(), call,
          ": LBFGS cannot work under loss scaling, as it evaluates the loss many times in one "
          "step; use torch::kBFloat16, or set scaler.enabled = false");
  require(!is_lbfgs() || window_.length() == 1, call, ": accumulation_steps is ", window_.length(),
          ", but LBFGS needs the whole loss in each call of its closure; add the batches up there");
  const DataParallelOptions& parallel = settings.options.data_parallel;
  require(parallel.bucket_bytes > 0, call, ": bucket_bytes is ", parallel.bucket_bytes,
          "; it must be above 0");
  require(!is_lbfgs() || !with_other_ranks_, call,
          ": LBFGS would search another line on each rank; use another optimizer, or turn "
          "data_parallel.enabled off");
  list_once(*optimizer_, call);
  if (with_other_ranks_ && get_world_size(ParallelMode::DATA) > 1) {
    const std::string shared = c10::str("accumulation_steps ", window_.length(), "\nloss scale ",
                                        scaler_.get_scale(), "\nmax_norm ", max_norm_.value_or(0),
                                        "\ndtype ", settings.dtype.value_or(at::kFloat));
    sync_ = std::make_unique<distributed::GradientSync>(all_parameters(*optimizer_), model,
                                                        parallel, shared, call);
  }
  if (settings.with_masters) masters_.emplace(all_parameters(*optimizer_));
  engine().set_owner(*optimizer_);
  if (settings.log_scale) engine().log_changes();
  if (model) {
    model_ = model;
    buffers_ = std::make_unique<BufferWatch>(model);
    engine().set_namer(
        [model = std::move(model)](const at::Tensor& tensor) { return name_in(*model, tensor); });
  }
}

bool OptimizerCore::is_lbfgs() const {
  return dynamic_cast<torch::optim::LBFGS*>(&*optimizer_) != nullptr;
}

void OptimizerCore::clear_window() {
  window_.clear();
  divisor_.reset();
  engine().set_in_window(false);
}

void OptimizerCore::zero_grad(bool set_to_none) {
  if (window_.open()) return;
  gradients_.forget();
  optimizer_->zero_grad(set_to_none);
  clear_window();
  // An update given up after unscale_: the next gradients are scaled again.
  if (engine().in_round(*optimizer_)) engine().update();
}

void OptimizerCore::backward(const at::Tensor& loss, std::optional<double> weight) {
  require(loss.defined(), "backward: the loss is an undefined tensor; pass the criterion's result");
  require(loss.numel() == 1, "backward: the loss has shape ", loss.sizes(),
          "; reduce it to one number with mean() or sum()");
  require(loss.requires_grad() || weight == 0,
          "backward: the loss has no autograd history; compute it from the parameters, outside "
          "NoGradGuard");
  require(!weight || !is_lbfgs(),
          "backward: LBFGS takes no weight; pass the loss whose value the closure returns");
  require<std::logic_error>(!engine().in_round(*optimizer_),
                            "backward: called after unscale_(), which would mix scaled and "
                            "unscaled gradients; call step() or zero_grad() first");
  const NoAutocast no_autocast;
  const ProfileScope phase("backward");
  if (divisor_) clear_window();  // the last update failed
  const std::uint64_t capture = capture_id(loss.device());
  window_.join_capture(capture, weight.has_value(), "backward");
  const double factor = window_.begin_backward(weight);
  // The mean of no tokens is NaN, and adds nothing to the joined batch.
  if (factor != 0) {
    at::Tensor scaled;
    {
      const c10::AutoGradMode enable_grad(true);
      scaled = engine().scale(loss);
      if (factor != 1) scaled = scaled.to(moment_type(scaled.scalar_type())).mul(factor);
    }
    if (dtype_) {
      widen_gradients(all_parameters(*optimizer_));  // those that this backward adds to
      sum_shared_gradients_in_fp32(scaled);
    }
    // A graph cannot hold sums that only the step waits for, so there the step also starts them.
    if (sync_ && window_.next_step_updates() && capture == 0) {
      sync_->overlap(all_parameters(*optimizer_), window_.unit(), [&] { scaled.backward(); });
    } else {
      scaled.backward();
    }
  }
  window_.end_backward(weight);
  // With several ranks, the reducer has its own warning about edits.
  if (factor != 0) gradients_.after_backward(*optimizer_, engine().enabled() && !sync_);
  engine().set_in_window(weight || window_.length() > 1);
}

void OptimizerCore::unscale() {
  // Between batches it can only be meant for flush(), unless gradients come without backward().
  const bool before_flush = window_.open() && !window_.in_batch() && window_.weighted().has_value();
  require<std::logic_error>(
      before_flush || window_.next_step_updates() || engine().in_round(*optimizer_),
      "unscale_: the next step() does not end the accumulation window, so "
      "the gradients are not complete; call it only before every ",
      window_.length(), "-th step(), or between step() and flush()");
  const ProfileScope phase("unscale");
  StepSettings settings = begin_update(!before_flush);
  if (settings.divisor == 0) settings.divisor = 1;
  engine().unscale(*optimizer_, settings);
}

StepSettings OptimizerCore::begin_update(bool with_batch) {
  const NoAutocast no_autocast;
  if (!divisor_) {
    window_.join_capture(engine().capture_id(), /*with_weight=*/false, "step");
    require<std::logic_error>(!with_other_ranks_ || engine().capture_id() == 0,
                              "step: the ranks meet on the host in each step, so with several "
                              "ranks it cannot be captured in a CUDA graph; capture only forward "
                              "and backward");
    gradients_.before_update(*optimizer_);
    // A rank with no batch left must not add its last update's gradients.
    if (!with_batch && !window_.started()) optimizer_->zero_grad();
    double divisor = window_.begin_update(with_batch);
    if (sync_) {
      const distributed::GradientSync::Contribution own{.factor = window_.unit(),
                                                        .count = divisor * window_.unit(),
                                                        .weighted = window_.weighted()};
      divisor = sync_->average(all_parameters(*optimizer_), own, window_.length() > 1) ? 1 : 0;
    }
    divisor_ = divisor;
    if (precision_ && divisor > 0 && engine().capture_id() == 0 && precision_->is_due())
      precision_->sample(all_parameters(*optimizer_), 1 / (scaler_.get_scale() * divisor));
  }
  return {.divisor = *divisor_,
          .masters = masters(),
          .across_ranks = with_other_ranks_ && distributed::is_spread(all_parameters(*optimizer_))};
}

StepResult OptimizerCore::step(const std::function<at::Tensor()>& closure) {
  require(closure || !is_lbfgs(), "step: LBFGS needs a closure; call step(closure)");
  const AutocastState callers;
  const auto evaluate = [&] {
    // Later evaluations come from inside the update, but get the caller's autocast state too.
    const auto go_back = c10::make_scope_exit([present = AutocastState()] { present.restore(); });
    callers.restore();
    const c10::AutoGradMode enable_grad(true);
    return closure();
  };
  const at::Tensor loss = closure ? evaluate() : at::Tensor();
  if (!window_.next_step_updates()) {
    require<std::logic_error>(!engine().in_round(*optimizer_),
                              "step: the gradients of a short accumulation window were unscaled; "
                              "end it with flush()");
    window_.join_capture(engine().capture_id(), /*with_weight=*/false, "step");
    window_.end_batch();
    engine().set_in_window(true);
    return {StepResult(), loss};
  }
  const ProfileScope phase("step");
  StepSettings settings = begin_update(/*with_batch=*/true);
  if (is_lbfgs()) {
    settings.closure = evaluate;
    settings.first_loss = loss;
  }
  return {update(std::move(settings)), loss};
}

StepResult OptimizerCore::flush() {
  if ((!window_.started() && !sync_) || is_lbfgs()) return {};
  const ProfileScope phase("step");
  return update(begin_update(window_.in_batch()));
}

StepResult OptimizerCore::update(StepSettings settings) {
  const NoAutocast no_autocast;
  if (settings.divisor == 0) {
    zero_grad(/*set_to_none=*/false);
    return {};
  }
  // A CUDA graph of a fused step must also follow a schedule that is set after its capture.
  if (has_schedule_ || is_fused(*optimizer_)) settings.schedule = &schedule_;
  settings.max_norm = max_norm_;
  settings.exact_clipping = !dtype_ && !engine().enabled();
  StepResult result = engine().step(*optimizer_, std::move(settings));
  clear_window();
  const bool skipped = engine().known_to_skip(*optimizer_);
  engine().update();
  if (skipped && buffers_) buffers_->check();
  return result;
}

void OptimizerCore::attach(const kernels::ScheduleOptions& rule,
                           std::optional<std::int64_t> position) {
  schedule_.rule.write(rule);
  if (position || !has_schedule_) schedule_.position.write(position.value_or(0));
  has_schedule_ = true;
}

double OptimizerCore::schedule_factor() const {
  return has_schedule_ ? kernels::schedule_factor(schedule_.rule.read(), schedule_.position.read())
                       : 1;
}

}  // namespace ampengine::detail
