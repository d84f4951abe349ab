#include "step/step.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/lbfgs.h>

#include "ampengine/diagnostics/profiler.h"
#include "base/log.h"
#include "distributed/placement.h"
#include "hooks/dispatch.h"
#include "hooks/gradient_hooks.h"
#include "hooks/thread_modes.h"
#include "optim/gather_for_update.h"
#include "optim/joined.h"
#include "runtime/devices.h"

namespace ampengine::detail {

Step::Step(OptimizerRef optimizer, const StepOptions& options, const LossScale& scale,
           std::shared_ptr<torch::nn::Module> model, const char* call)
    : optimizer_(std::move(optimizer)),
      options_(options),
      window_(*optimizer_, options.accumulation_steps),
      with_other_ranks_(options.data_parallel.enabled && get_world_size() > 1),
      gradient_scale_(*optimizer_) {
  const OrdinaryThread ordinary(*optimizer_);
  require(options.max_norm.value_or(1) > 0, call, ": max_norm is ", options.max_norm.value_or(1),
          "; it must be above 0, or unset for no clipping");
  require(window_.length() >= 1, call, ": accumulation_steps is ", window_.length(),
          "; it must be at least 1");
  require(!is_lbfgs() || window_.length() == 1, call, ": accumulation_steps is ", window_.length(),
          ", but LBFGS needs the whole loss in each call of its closure; add the batches up there");
  require(options.data_parallel.bucket_bytes > 0, call, ": bucket_bytes is ",
          options.data_parallel.bucket_bytes, "; it must be above 0");
  require(!is_lbfgs() || !with_other_ranks_, call,
          ": LBFGS would search another line on each rank; use another optimizer, or turn "
          "data_parallel.enabled off");
  list_once(*optimizer_, call);
  // Also on one rank, so that a program which works there works on several.
  if (options.data_parallel.enabled && options.data_parallel.shard_state)
    require_shardable(*optimizer_, call);
  if (options.update_in_backward) start_updating_in_backward(scale, call);
  if (model) model_watch_.emplace(model);
  if (with_other_ranks_ && get_world_size(ParallelMode::DATA) > 1)
    join_ranks(scale, std::move(model), call);
  require(sync_ || !sharded_state().has_sharded_state(), call,
          ": this rank has only a shard of the optimizer's state; leave data_parallel.enabled on");
  if (options.with_masters) masters_.emplace(all_parameters(*optimizer_));
  if (sync_ && !sharded_) unshard_earlier(call);
  shard(call);
}

void Step::zero_grad(bool set_to_none) {
  const OrdinaryThread ordinary(*optimizer_);
  require_no_update_begun("zero_grad");
  if (window_.open()) {
    if (gradient_scale_.has_unscaled()) drop_gradients("zero_grad: after a plain loss.backward()");
    return;
  }
  optimizer_->zero_grad(set_to_none);
  gradient_scale_.after_clearing();
  give_up();
}

void Step::follow(LossScale& scale) {
  if (phase_ < Phase::kUnscaled) gradient_scale_.follow(scale);
}

void Step::check_gradients(LossScale& scale, bool with_weight, bool adds, const char* call) {
  require_own_weights(call);
  if (phase_ >= Phase::kUnscaled) return;
  gradient_scale_.require_scaled(scale, adds, call);
  gradient_scale_.require_cleared(with_weight || window_.length() > 1, call);
  gradient_scale_.follow(scale);
}

void Step::backward(LossScale& scale, const at::Tensor& loss, std::optional<double> weight,
                    bool retain_graph) {
  require(loss.defined(), "backward: the loss is an undefined tensor; pass the criterion's result");
  require(loss.numel() == 1, "backward: the loss has shape ", loss.sizes(),
          "; reduce it to one number with mean() or sum()");
  require(loss.requires_grad() || weight == 0,
          "backward: the loss has no autograd history; compute it from the parameters, outside "
          "NoGradGuard");
  require(!weight || !is_lbfgs(),
          "backward: LBFGS takes no weight; pass the loss whose value the closure returns");
  require<std::logic_error>(phase_ < Phase::kUnscaled,
                            "backward: called after unscale_(), which would mix scaled and "
                            "unscaled gradients; call step() or zero_grad() first");
  const NoAutocast no_autocast;
  const ProfileScope profile("backward");
  check_gradients(scale, weight.has_value(), /*adds=*/true, "backward");
  if (in_backward_) return backward_and_update(scale, loss, weight, retain_graph);
  if (phase_ == Phase::kSynced) give_up();  // the last update threw
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  const std::uint64_t capture = capture_id(loss.device());
  window_.join_capture(capture, weight.has_value(), "backward");
  const double factor = window_.begin_backward(weight);
  // The factor is 0 for a batch of no tokens, whose loss is NaN and must add nothing.
  if (factor != 0) {
    at::Tensor scaled;
    {
      const c10::AutoGradMode enable_grad(true);
      scaled = scale.scale(loss);
      if (factor != 1) scaled = scaled.to(moment_type(scaled.scalar_type())).mul(factor);
    }
    if (options_.dtype) {
      widen_gradients(parameters);  // those that this backward adds to
      sum_shared_gradients_in_fp32(scaled);
    }
    GradientScale::before_backward(scaled, parameters, scale);
    run_backward(scale, scaled, parameters, retain_graph);
  }
  window_.end_backward(weight);
  phase_ = Phase::kBackward;
  gradient_scale_.after_backward(parameters, scale);
  if (factor == 0) return;
  // With several ranks, `GradientSync` has its own warning about edited gradients.
  gradients_.after_backward(*optimizer_, scale.enabled() && !sync_);
  if (model_watch_)
    model_watch_->after_backward(parameters, loss,
                                 [](const at::Tensor& each) { return each.grad().defined(); });
}

void Step::run_backward(LossScale& scale, const at::Tensor& scaled,
                        const std::vector<at::Tensor>& parameters, bool retain_graph) {
  const std::vector<GradientMark> before = mark_gradients(parameters);
  const GradientScale::ScaledBackward is_scaled;
  try {
    // The window's last batch sends its gradients to the other ranks as they come. A CUDA graph
    // cannot hold a collective that only the step waits for, and its replays write to gradients
    // unseen, so once there is one, it is the step that sends them.
    backward_captured_ = backward_captured_ || is_capturing(scaled.device());
    if (sync_ && window_.next_step_updates() && !backward_captured_) {
      sync_->backward(scaled, retain_graph, parameters, window_.unit());
    } else {
      scaled.backward({}, retain_graph);
    }
  } catch (...) {
    // What the pass has added cannot be taken out again, and a second try would add it twice.
    if (std::ranges::all_of(before, &GradientMark::unchanged) &&
        mark_gradients(parameters).size() == before.size()) {
      window_.undo_backward();
      if (!before.empty()) gradient_scale_.after_backward(parameters, scale);
    } else {
      drop_gradients(before.empty() && !window_.started() ? nullptr
                                                          : "backward: it failed half-way");
    }
    throw;
  }
}

void Step::drop_gradients(const char* cause) {
  optimizer_->zero_grad();
  gradient_scale_.after_clearing();
  if (sync_ && window_.open()) {
    window_.drop_gradients();  // the other ranks still end the window at the same batch
  } else {
    give_up();
  }
  if (cause == nullptr) return;
  log(LogLevel::kWarning,
      c10::str(cause, ", so all gradients since the last update are dropped",
               window_.length() > 1 ? ", with the accumulation window's earlier batches" : ""));
}

void Step::unscale(LossScale& scale) {
  require<std::logic_error>(!in_backward_,
                            "unscale_: with update_in_backward, backward() leaves no gradients to "
                            "read or clip; step()'s result has their norm");
  // Between batches, `unscale_` can only precede flush(), unless backward() is not being used.
  const bool before_flush =
      phase_ == Phase::kIdle && window_.open() && window_.weighted().has_value();
  require<std::logic_error>(
      before_flush || window_.next_step_updates() || phase_ >= Phase::kUnscaled,
      "unscale_: the next step() does not end the accumulation window, so "
      "the gradients are not complete; call it only before every ",
      window_.length(), "-th step(), or between step() and flush()");
  const ProfileScope profile("unscale");
  check_gradients(scale, /*with_weight=*/false, /*adds=*/false, "unscale_");
  Settings settings = sync(scale, /*with_batch=*/!before_flush, /*to_unscale=*/true);
  if (settings.divisor == 0) settings.divisor = 1;
  unscale_with(scale, settings);
}

void Step::require_plain(const char* call) const {
  require<std::logic_error>(!sharded_ && !in_backward_, call, ": with ",
                            sharded_ ? "shard_state" : "update_in_backward",
                            ", call it on the AMPOptimizer, and not on its scaler");
}

void Step::plain_unscale(LossScale& scale) {
  if (window_.open()) return unscale(scale);
  require_plain("unscale_");
  check_gradients(scale, /*with_weight=*/false, /*adds=*/false, "unscale_");
  unscale_with(scale, {});
}

StepResult Step::plain_step(LossScale& scale) {
  require_plain("step");
  const NoAutocast no_autocast;
  check_gradients(scale, /*with_weight=*/false, /*adds=*/false, "step");
  return update(scale, {.stock_clipping = !scale.enabled()});
}

StepResult Step::step(LossScale& scale, const std::function<at::Tensor()>& closure) {
  require(closure || !is_lbfgs(), "step: LBFGS needs a closure; call step(closure)");
  const auto evaluate = [&closure, callers = AutocastState()] {
    // Later evaluations come from inside the update, but get the caller's autocast state too.
    const auto go_back = c10::make_scope_exit([present = AutocastState()] { present.restore(); });
    callers.restore();
    const c10::AutoGradMode enable_grad(true);
    return closure();
  };
  const at::Tensor loss = closure ? evaluate() : at::Tensor();
  check_gradients(scale, /*with_weight=*/false, /*adds=*/false, "step");
  if (in_backward_) return {finish_update_in_backward(scale), loss};
  if (!window_.next_step_updates()) {
    require<std::logic_error>(phase_ < Phase::kUnscaled,
                              "step: the gradients of a short accumulation window were unscaled; "
                              "end it with flush()");
    window_.join_capture(capture_id(scale.device()), /*with_weight=*/false, "step");
    window_.end_batch();
    if (phase_ == Phase::kBackward) phase_ = Phase::kIdle;
    return {StepResult(), loss};
  }
  const ProfileScope profile("step");
  Settings settings = sync(scale, /*with_batch=*/true);
  if (is_lbfgs()) {
    settings.closure = evaluate;
    settings.first_loss = loss;
  }
  return {finish(scale, std::move(settings)), loss};
}

StepResult Step::flush(LossScale& scale) {
  if (in_backward_) return phase_ == Phase::kIdle ? StepResult() : step(scale, nullptr);
  if ((!window_.started() && !sync_) || is_lbfgs()) return {};
  const ProfileScope profile("step");
  if (window_.started()) check_gradients(scale, /*with_weight=*/false, /*adds=*/false, "flush");
  return finish(scale, sync(scale, /*with_batch=*/phase_ != Phase::kIdle));
}

// Sync: closes the accumulation window and averages over the ranks, once for each update.
Step::Settings Step::sync(const LossScale& scale, bool with_batch, bool to_unscale) {
  const NoAutocast no_autocast;
  if (to_unscale && mean_ == Mean::kInShards) divisor_.reset();  // after a failed update
  if (!divisor_) {
    const std::uint64_t capture = capture_id(scale.device());
    window_.join_capture(capture, /*with_weight=*/false, "step");
    require<std::logic_error>(!with_other_ranks_ || capture == 0,
                              "step: the ranks meet on the host in each step, so with several "
                              "ranks it cannot be captured in a CUDA graph; capture only forward "
                              "and backward");
    shard("step");
    drop_shard_gradients();
    gradients_.before_update(*optimizer_);
    // A rank with no batch left must not add its last update's gradients.
    if (!with_batch && !window_.started()) optimizer_->zero_grad();
    double divisor = window_.close(with_batch);
    if (sync_) {
      const distributed::GradientSync::Contribution own{
          .factor = window_.unit(),
          .count = divisor * window_.unit(),
          .weighted = window_.weighted(),
          .reads = precision_ && precision_->samples_next(),
          .unscales = to_unscale};
      mean_ = sync_->average(all_parameters(*optimizer_), own, window_.length() > 1);
      divisor = mean_ == Mean::kNone ? 0 : 1;
    }
    divisor_ = divisor;
    phase_ = std::max(phase_, Phase::kSynced);
    if (precision_ && divisor > 0 && capture == 0 && precision_->is_due())
      precision_->sample(all_parameters(*optimizer_), 1 / (scale.snapshot().state.scale * divisor));
  }
  return {.divisor = *divisor_,
          .masters = masters(),
          .across_ranks = with_other_ranks_ && distributed::is_spread(all_parameters(*optimizer_))};
}

// Scan and decide: one read of the gradients gives their norm and any overflow. From those the
// device decides whether to skip, and on one factor that unscales, averages and clips.
bool Step::scan_and_decide(ParamTable& table, StepTensors& tensors, LossScale& scale,
                           const Settings& settings, double max_grad_norm) {
  if (tensors.params.empty() && !settings.across_ranks) return false;
  if (settings.across_ranks)
    tensors.share_among_ranks(parameters(), settings.in_shards ? sync_->shard_group().size() : 1);
  table.load(tensors);
  // Once the scale is on a GPU it stays there, so that optimizers do not move it back and forth.
  const c10::Device device = scale.device().is_cuda() ? scale.device() : table.decision_device();
  captured_ = captured_ || is_capturing(device);
  kernels::DecisionInputs inputs{.decision = decision_.on(device),
                                 .scaler = scale.state_on(device),
                                 .max_norm = settings.max_norm.value_or(HUGE_VAL),
                                 .max_grad_norm = max_grad_norm,
                                 .divisor = settings.divisor,
                                 .already_unscaled = phase_ >= Phase::kUnscaled,
                                 .keep_found_inf = scanned_by_unscale_};
  if (settings.scheduled) schedule_.add_to(inputs, device);
  table.decide(with_other_ranks_totals(table.scan(), table.decision_device(), settings), inputs,
               device);
  table.count_overflows(decision_);
  scanned_ = true;
  return true;
}

// The update that follows skips if this finds an overflow, whatever is done to the gradients
// between.
void Step::unscale_with(LossScale& scale, const Settings& settings) {
  require<std::logic_error>(phase_ != Phase::kDone,
                            "unscale_: called after step(); call it before");
  require<std::logic_error>(phase_ < Phase::kUnscaled,
                            "unscale_: this optimizer's gradients are already unscaled; call it at "
                            "most once between two updates of the scale");
  const c10::NoGradGuard no_grad;
  parameters_.refresh(*optimizer_, "unscale_");
  before_unscaling(scale, settings);
  if (settings.masters != nullptr) widen_gradients(parameters());  // 16 bits could not hold them
  StepTensors tensors = gather_gradients(parameters(), Access::kWrite, "unscale_");
  if (scan_and_decide(unscale_table_, tensors, scale, settings)) {
    unscale_table_.multiply(decision_);
    tensors.finish_writing();
    scanned_by_unscale_ = true;
  }
  unscale_capture_ = capture_of(scale);
  gradient_scale_.after_unscaling();
  phase_ = Phase::kUnscaled;
}

void Step::before_unscaling(LossScale& scale, const Settings& settings) {
  if (phase_ >= Phase::kUnscaled) return;
  gradient_scale_.before_unscaling(scale, /*is_mean=*/settings.divisor != 1);
  gradient_scale_.observe(parameters(), scale);
}

StepResult Step::finish(LossScale& scale, Settings settings) {
  const NoAutocast no_autocast;
  if (settings.divisor == 0) {
    zero_grad(/*set_to_none=*/false);
    return {};
  }
  // The shards' sums are added up, so all ranks must have them at one scale.
  if (sharded_ && mean_ == Mean::kToUnscale && phase_ < Phase::kUnscaled)
    unscale_with(scale, settings);
  settings.max_norm = options_.max_norm;
  settings.in_shards = sharded_;
  // A CUDA graph of a fused step must also follow a schedule that is set after its capture.
  settings.scheduled = schedule_.is_set() || updates_in_one_pass(*optimizer_);
  settings.stock_clipping = !options_.dtype && !scale.enabled();
  StepResult result = update(scale, settings);
  clear_window();
  return result;
}

StepResult Step::update(LossScale& scale, const Settings& settings) {
  require<std::logic_error>(phase_ != Phase::kDone,
                            "step: this optimizer was already stepped; call update() first");
  const auto note_failure = c10::make_scope_exit([&] {
    if (phase_ == Phase::kUnscaled) phase_ = Phase::kFailed;
  });
  parameters_.refresh(*optimizer_, "step");
  const std::uint64_t capture = capture_of(scale);
  require<std::logic_error>(
      phase_ < Phase::kUnscaled || capture == unscale_capture_,
      "step: only one of unscale_() and step() is in a CUDA graph, whose replays the other would "
      "know nothing of; capture both or neither");
  require_replayable(*optimizer_, parameters(), capture);
  before_unscaling(scale, settings);
  result_.reset();
  if (sharded_ && mean_ != Mean::kInShards) cut_gradients();
  if (average_) average_->start(held(parameters()), settings.masters);
  if (updates_in_one_pass(*optimizer_)) {
    update_fused(scale, settings);
  } else {
    update_stock(scale, settings);
  }
  phase_ = Phase::kDone;
  if (scanned_) scale.warn_if_never_used();
  return StepResult(result_);
}

// Update: a fused optimizer applies the decision's factor as it loads each gradient, and the host
// never learns what was decided.
void Step::update_fused(LossScale& scale, const Settings& settings) {
  const c10::NoGradGuard no_grad;
  StepTensors tensors = gather_for_update(*optimizer_, settings.masters, "step", sharded_);
  const std::vector<at::Tensor> averaged =
      average_ ? held(parameters()) : std::vector<at::Tensor>();
  if (average_) average_->add_to(tensors, averaged);
  if (!scan_and_decide(table_, tensors, scale, settings, tensors.max_grad_norm)) return;
  table_.update(decision_, sharded_ ? &sync_->shard_group() : nullptr);
  tensors.finish_writing();
  if (average_) average_->move_others(averaged, tensors, settings.masters, decision_);
  result_ = std::make_shared<Readback>(decision_.bytes());
  // On a GPU one rank's host may know of a skip and another's not yet, so there all gather.
  if (sharded_ && !(decision_.device().is_cpu() && known_to_skip())) sync_->gather_weights();
}

void Step::give_up() {
  gradients_.forget();
  clear_window();
  phase_ = phase_ >= Phase::kUnscaled ? Phase::kDone : Phase::kIdle;
}

void Step::clear_window() {
  window_.clear();
  divisor_.reset();
  drop_shard_gradients();
}

void Step::reset() {
  if (phase_ >= Phase::kUnscaled) {
    gradient_scale_.after_update(parameters());
    clear_window();
    phase_ = Phase::kIdle;
  }
  scanned_ = scanned_by_unscale_ = false;
  unscale_capture_ = 0;
  result_.reset();
}

bool Step::is_lbfgs() const { return dynamic_cast<torch::optim::LBFGS*>(&*optimizer_) != nullptr; }

std::uint64_t Step::capture_of(const LossScale& scale) const {
  return scale.device().is_cuda() ? capture_id(scale.device()) : capture_of_first_gpu(parameters());
}

bool Step::known_to_skip() const {
  return result_ && result_->ready() && result_->get<kernels::StepDecision>().found_inf;
}

}  // namespace ampengine::detail
