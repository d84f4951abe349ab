#include "step/checks.h"

#include <algorithm>

#include "base/log.h"
#include "optim/joined.h"
#include "optim/param_groups.h"
#include "optim/updater.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

using std::logic_error;

/// Whether the gradient has an element that is not 0. It waits for the GPU. The values count, since
/// zeroing through `data()` leaves no other sign.
bool has_values(const at::Tensor& weight) {
  const at::Tensor& grad = weight.grad();
  return grad.defined() && (is_capturing(grad.device()) || grad.to_dense().any().item<bool>());
}

void refuse_unclear_pass(bool has_one, const char* call) {
  require<std::logic_error>(
      !has_one, call,
      ": another backward pass has reached the parameters since the last step(), "
      "and may or may not be a batch; call zero_grad() to drop it, or step() to count it");
}

}  // namespace

Checks::Checks(const ParamStore& params, const GradState& grads,
               std::shared_ptr<torch::nn::Module> model)
    : params_(&params),
      grads_(&grads),
      is_lbfgs_(is_lbfgs(params.optimizer())),
      is_fused_(updates_in_one_pass(params.optimizer())) {
  if (model) model_watch_.emplace(std::move(model));
}

void Checks::check_gradients(const char* call) {
  params_->require_own_weights(call);
  if (grads_->phase() >= Phase::kUnscaled) return;
  forget_plain_pass_if_cleared();
  require<logic_error>(!has_plain_pass_, call,
                       ": the gradients hold the result of a plain loss.backward(), which may or "
                       "may not have a loss scale; call zero_grad(), and then "
                       "optimizer.backward(loss)");
  const auto is_left = [](const GradientMark& mark) {
    return mark.unchanged() && !is_capturing(mark.parameter().device()) &&
           has_values(mark.parameter());
  };
  has_added_to_left_over_ =
      has_added_to_left_over_ && std::ranges::any_of(params_->weights(), has_values);
  const bool is_left_over = is_left_over_ && std::ranges::any_of(marks_, is_left);
  require<logic_error>(
      !(is_left_over || has_added_to_left_over_) || grads_->is_captured(), call,
      ": the gradients of the last update are still there, and cannot be part of a "
      "mean over batches or tokens; call zero_grad() first");
}

void Checks::require_window_kept(bool was_cleared, const char* call) const {
  require<logic_error>(!grads_->is_open() || !(was_cleared || has_added_to_cleared_), call,
                       ": gradients were cleared in the middle of an accumulation window; "
                       "call zero_grad() on ampengine's optimizer, which waits for the window's "
                       "end, not on the model or the wrapped optimizer");
}

void Checks::forget_plain_pass_if_cleared() {
  has_plain_pass_ = has_plain_pass_ && std::ranges::any_of(params_->weights(), has_values);
}

// The host counts batches and weights, and a replay runs no host code.
void Checks::join_capture(std::uint64_t capture, bool with_weight, const char* call) {
  const bool is_weighted = grads_->weighted().value_or(false);
  require<logic_error>(
      capture == 0 || !with_weight || (grads_->length() == 1 && !grads_->weighted()), call,
      ": a CUDA graph would replay with this weight whatever the batch; multiply the loss by a "
      "tensor instead, or leave the weight out");
  if (grads_->batches() == 0 && !is_weighted) window_capture_ = capture;
  require<logic_error>(
      capture == window_capture_ || (grads_->length() == 1 && !is_weighted), call,
      ": a CUDA graph holds only some of the calls of one accumulated or weighted update, and "
      "its replays would not be counted; capture all of them together, or none");
}

bool Checks::were_cleared() const {
  const auto is_gone = [](const GradientMark& mark) { return !mark.parameter().grad().defined(); };
  if (std::ranges::any_of(marks_, is_gone)) return true;
  // Zeroed in place. The values are read only if the user has written to every gradient.
  const auto was_written = [](const GradientMark& x) { return x.same_tensor() && !x.unchanged(); };
  return !marks_.empty() && window_capture_ == 0 && std::ranges::all_of(marks_, was_written) &&
         std::ranges::none_of(marks_, has_values, &GradientMark::parameter);
}

void Checks::before_backward(const at::Tensor& loss, std::optional<double> weight) {
  require(loss.defined(), "backward: the loss is an undefined tensor; pass the criterion's result");
  require(loss.numel() == 1, "backward: the loss has shape ", loss.sizes(),
          "; reduce it to one number with mean() or sum()");
  require(loss.requires_grad() || weight == 0,
          "backward: the loss has no autograd history; compute it from the parameters, outside "
          "NoGradGuard");
  refuse_idle_passes();
  require(!weight || !is_lbfgs_,
          "backward: LBFGS takes no weight; pass the loss whose value the closure returns");
  const double value = weight.value_or(1);
  require(value == 0 || (value >= 0x1p-50 && value <= 0x1p50), "backward: the weight is ", value,
          "; it must be the count that the loss is the mean of: 0, or from 2^-50 to 2^50");
  require<logic_error>(grads_->phase() < Phase::kUnscaled,
                       "backward: called after unscale_(), which ends an update's batches; call "
                       "step() or zero_grad() first");
  check_gradients("backward");
  if (grads_->phase() == Phase::kClosed) return;  // the last update threw, and its window is over
  join_capture(capture_id(loss.device()), weight.has_value(), "backward");
  require<logic_error>(grads_->weighted().value_or(weight.has_value()) == weight.has_value(),
                       "backward: called both with and without a weight for one update; give a "
                       "weight to every call or to none");
  require_window_kept(grads_->is_open() && were_cleared(), "backward");
}

// The pass may be meant for another optimizer, so most of what it finds is refused only at this
// one's next call.
void Checks::before_pass(PassKind kind, bool scaled) {
  refuse_own_steps();
  if (kind < PassKind::kLoneScaler) forget_plain_pass_if_cleared();
  has_plain_pass_ =
      has_plain_pass_ || kind == PassKind::kLoneScaler || (kind == PassKind::kPlain && scaled);
  if (kind == PassKind::kOwnBackward) return;
  has_added_to_cleared_ = grads_->is_open() && (has_added_to_cleared_ || were_cleared());
  const auto may_be_left = [](const GradientMark& mark) {  // without waiting for a GPU
    return mark.unchanged() && (mark.parameter().is_cuda() || has_values(mark.parameter()));
  };
  if (is_left_over_ && std::ranges::any_of(marks_, may_be_left)) has_added_to_left_over_ = true;
  const std::uint64_t capture = grads_->length() > 1 ? capture_of_first_gpu(params_->weights()) : 0;
  if (capture == 0) return;
  require<logic_error>(
      kind != PassKind::kOtherWrapper,
      "backward: it reaches the parameters of another optimizer that accumulates, "
      "which could not drop a CUDA graph's replays; freeze them during the capture");
  join_capture(capture, /*with_weight=*/false, "backward");
}

// LibTorch has no hook for an optimizer's own `step()`, which would round its update into a 16-bit
// weight and miss the master. It shows as a write to the weight between a pass and the clearing of
// its gradients, again and again, with no step of the wrapper's.
void Checks::refuse_own_steps() {
  constexpr int kMostUnseenSteps = 3;
  const bool was_stepped = weight_watch_ && gradient_mark_ && !gradient_mark_->unchanged() &&
                           weight_watch_->differs_from(gradient_mark_->parameter());
  weight_watch_.reset();
  unseen_steps_ = was_stepped ? unseen_steps_ + 1 : 0;
  require<logic_error>(unseen_steps_ < kMostUnseenSteps,
                       "backward: the 16-bit weights are being updated by the wrapped optimizer's "
                       "own step(), which misses their fp32 masters and loses small updates; call "
                       "step() on ampengine's optimizer");
}

void Checks::after_pass() {
  after_change();
  if (is_fused_ || ++passes_since_step_ < 2) return;
  for (const auto& param : params_->params()) {
    // A later optimizer may rightly be training it.
    if (!is_narrow(param->weight) || !param->weight.grad().defined() ||
        param->record.params.back() != param.get())
      continue;
    weight_watch_.emplace(param->weight, /*any_write=*/true);
    gradient_mark_.emplace(param->weight);
    return;
  }
}

// A few batches may rightly miss the parameters. So may all, if those are the model's own, such as
// a head that is not in use yet.
void Checks::refuse_idle_passes() {
  constexpr int kMostIdlePasses = 90;
  if (idle_passes_ < kMostIdlePasses) return;
  idle_passes_ = 1;
  const std::vector<at::Tensor>& weights = params_->weights();
  require<logic_error>(
      std::ranges::none_of(weights, &at::Tensor::requires_grad) ||
          (model_watch_ && model_watch_->has_any_of(weights)),
      "backward: no loss so far has reached any of the optimizer's parameters, so nothing is being "
      "trained; make the optimizer from this model's parameters(), not from a copy's");
}

void Checks::after_backward(const at::Tensor& loss, ModelWatch::Reached reached) {
  if (idle_passes_ && std::ranges::any_of(params_->weights(), reached)) idle_passes_.reset();
  if (idle_passes_ && ++*idle_passes_ == 1) {
    log(LogLevel::kWarning,
        "backward: the loss reached none of the optimizer's parameters, so step() has nothing to "
        "train; check that the optimizer was made from this model's parameters()");
  }
  if (model_watch_) model_watch_->after_backward(params_->weights(), loss, reached);
}

bool Checks::before_unscale(std::uint64_t capture) {
  require<logic_error>(grads_->phase() != Phase::kDone,
                       "unscale_: called after step(); call it before");
  require<logic_error>(grads_->phase() < Phase::kUnscaled,
                       "unscale_: this optimizer's gradients are already unscaled; call it at most "
                       "once between two updates of the scale");
  // Between batches it can only precede flush(), unless the batches come without backward().
  const bool is_last = grads_->next_step_updates();
  const bool before_flush = grads_->phase() == Phase::kIdle && grads_->is_open() &&
                            grads_->weighted().has_value() && !(is_last && grads_->is_captured());
  require<logic_error>(before_flush || is_last,
                       "unscale_: the next step() does not end the accumulation window, so the "
                       "gradients are not complete; call it only before every ",
                       grads_->length(), "-th step(), or between step() and flush()");
  if (before_flush)
    refuse_unclear_pass(is_last ? grads_->has_outside_pass() : grads_->has_unclear_pass(),
                        "unscale_");
  check_gradients("unscale_");
  require_window_kept(/*was_cleared=*/false, "unscale_");
  unscale_capture_ = capture;
  return !before_flush;
}

void Checks::before_step(std::uint64_t capture) {
  require<logic_error>(grads_->phase() != Phase::kDone,
                       "step: this optimizer was already stepped; call update() first");
  check_gradients("step");
  require_window_kept(/*was_cleared=*/false, "step");
  // What is added by hand to the mean of the earlier batches would get their weight.
  require<logic_error>(!grads_->is_open() || grads_->batch_has_pass() || grads_->is_captured() ||
                           grads_->weighted().value_or(false) ||
                           std::ranges::all_of(marks_, &GradientMark::unchanged),
                       "step: the gradients were changed by hand in a batch that had no backward "
                       "pass, and they hold the mean of the window's earlier batches; give each "
                       "batch to optimizer.backward(loss)");
  passes_since_step_ = unseen_steps_ = 0;
  weight_watch_.reset();
  if (grads_->next_step_updates()) return;
  require<logic_error>(grads_->phase() < Phase::kClosed,
                       "step: the gradients of a short accumulation window were unscaled; end it "
                       "with flush()");
  join_capture(capture, /*with_weight=*/false, "step");
}

void Checks::before_flush() {
  params_->require_own_weights("flush");
  if (grads_->is_started()) check_gradients("flush");
  refuse_unclear_pass(grads_->phase() == Phase::kIdle && grads_->has_unclear_pass(), "flush");
  passes_since_step_ = unseen_steps_ = 0;
  weight_watch_.reset();
}

void Checks::before_closing(std::uint64_t capture, bool with_other_ranks) {
  if (grads_->phase() < Phase::kClosed) join_capture(capture, /*with_weight=*/false, "step");
  require<logic_error>(!with_other_ranks || capture == 0,
                       "step: the ranks meet on the host in each step, so with several ranks it "
                       "cannot be captured in a CUDA graph; capture only forward and backward");
}

void Checks::before_update(std::uint64_t capture) const {
  require<logic_error>(
      grads_->phase() < Phase::kUnscaled || capture == unscale_capture_,
      "step: only one of unscale_() and step() is in a CUDA graph, whose replays the other would "
      "know nothing of; capture both or neither");
}

void Checks::before_saving(const char* call) const {
  require<logic_error>(grads_->phase() == Phase::kIdle || grads_->batches() == 0, call,
                       ": called between backward() or unscale_() and step() in an accumulation "
                       "window; save after step()");
}

void Checks::after_clearing() {
  has_plain_pass_ = has_added_to_left_over_ = false;
  has_added_to_cleared_ = has_added_to_cleared_ && grads_->is_open();
  after_change();
}

void Checks::after_change() {
  is_left_over_ = false;
  marks_.clear();
  if (grads_->is_open()) marks_ = mark_gradients(params_->weights());
}

void Checks::after_update(bool was_weighted) {
  has_added_to_cleared_ = has_added_to_left_over_ = false;
  is_left_over_ = was_weighted || grads_->length() > 1;
  marks_.clear();
  if (is_left_over_) marks_ = mark_gradients(params_->weights());
}

}  // namespace ampengine::detail
