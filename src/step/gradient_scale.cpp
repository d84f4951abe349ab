#include "step/gradient_scale.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/log.h"
#include "optim/joined.h"
#include "optim/masters.h"
#include "optim/param_groups.h"
#include "optim/param_tensors.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

std::atomic<int> scaled_backwards = 0;

/// Both may be undefined, for 1.
void rescale(const std::vector<at::Tensor>& parameters, const at::Tensor& from,
             const at::Tensor& to) {
  const c10::NoGradGuard no_grad;
  const at::Tensor factor = !from.defined() ? to
                            : !to.defined()
                                ? from.reciprocal()
                                : to / (from.is_cpu() || to.is_cpu() ? from : from.to(to.device()));
  if (factor.is_cpu() && factor.item<double>() == 1) return;
  widen_gradients(parameters);  // 16 bits could not hold the product
  multiply_gradients(parameters, factor);
}

}  // namespace

GradientScale::ScaledBackward::ScaledBackward() { ++scaled_backwards; }
GradientScale::ScaledBackward::~ScaledBackward() { --scaled_backwards; }

GradientScale::GradientScale(const torch::optim::Optimizer& optimizer)
    : optimizer_(&optimizer),
      observer_(std::make_shared<GradientListener>(
          [this](const at::Tensor& parameter) { on_gradient(parameter); })),
      own_step_(optimizer_,
                [this](bool announced) { before_own_step(announced ? optimizer_ : nullptr); }) {
  for (const torch::optim::Optimizer* member : members_of(optimizer)) {
    if (member != optimizer_)
      member_steps_.emplace_back(member,
                                 [this, member](bool /*announced*/) { before_own_step(member); });
  }
}

void GradientScale::observe(const std::vector<at::Tensor>& parameters, const LossScale& scale) {
  {
    const std::scoped_lock lock(mutex_);
    uses_ = scale.enabled() ? scale.uses() : nullptr;
  }
  if (!scale.enabled() || std::ranges::equal(parameters, observed_, &at::Tensor::is_same)) return;
  for (const at::Tensor& parameter : parameters) observe_gradient(parameter, observer_);
  observed_ = parameters;
}

void GradientScale::on_gradient(const at::Tensor& parameter) {
  arrived_ = true;
  const std::scoped_lock lock(mutex_);
  if (!unscaled_.empty()) unscaled_.erase(parameter.unsafeGetTensorImpl());
  if (scaled_backwards == 0 && uses_ && !uses_->handed_out && parameter.grad().defined())
    unscaled_.emplace(parameter.unsafeGetTensorImpl(), GradientMark(parameter));
}

bool GradientScale::has_unscaled() {
  const std::scoped_lock lock(mutex_);
  // The values count, since zeroing through `data()` leaves no other sign.
  const bool found = std::ranges::any_of(unscaled_, [](const auto& item) {
    return item.second.same_tensor() && !is_capturing(item.second.parameter().device()) &&
           item.second.has_values();
  });
  if (!found) unscaled_.clear();
  return found;
}

void GradientScale::require_scaled(const LossScale& scale, bool adds_scaled, const char* call) {
  // A loop that never scales its loss has the warning of `LossScale`.
  if (!unscaled_.empty() && (adds_scaled || scale.was_used()) && !scale.in_graph() &&
      has_unscaled() && scale.snapshot().state.scale != 1) {
    object(c10::str(call,
                    ": the gradients hold the result of a plain loss.backward(), which lacks the "
                    "loss scale; call zero_grad(), and then optimizer.backward(loss) or "
                    "scaler.scale(loss).backward()"),
           scale.uses()->read || scale.uses()->passed_on);
  }
  unscaled_.clear();
}

void GradientScale::require_cleared(bool next_is_mean, const char* call) {
  if (origin_ != Origin::kLeftOver || (!next_is_mean && !was_mean_)) return;
  const auto is_left = [](const GradientMark& mark) {
    return mark.unchanged() && !is_capturing(mark.parameter().device()) && mark.has_values();
  };
  require<std::logic_error>(std::ranges::none_of(marks_, is_left), call,
                            ": the gradients of the last update are still there, and cannot be "
                            "part of a mean over batches or tokens; call zero_grad() first");
}

void GradientScale::follow(LossScale& scale) {
  // A graph's replays change the gradients and the scale unseen.
  if (scale.in_graph() || is_capturing(scale.device())) after_clearing();
  if (origin_ == Origin::kUnknown || (!scale.enabled() && !carried_.defined())) return;
  const bool left_over = origin_ == Origin::kLeftOver;
  std::vector<at::Tensor> parameters;
  if (left_over) {
    for (const GradientMark& mark : marks_) {
      if (mark.unchanged()) parameters.push_back(mark.parameter());
    }
    if (parameters.empty()) return forget_origin();
  }
  const at::Tensor present = scale.value();
  if (carried_.is_same(present)) return;
  if (!left_over) parameters = all_parameters(*optimizer_);
  rescale(parameters, carried_, present);
  carried_ = present;
  marks_ = mark_gradients(parameters);
}

void GradientScale::before_backward(const at::Tensor& scaled,
                                    const std::vector<at::Tensor>& parameters,
                                    const LossScale& scale) {
  if (!scale.enabled() || scale.uses()->passed_on) return;
  const std::unordered_set<const void*> own = addresses_of(parameters);
  scale.uses()->passed_on = std::ranges::any_of(leaves_of(scaled), [&](const at::Tensor& leaf) {
    return !own.contains(leaf.unsafeGetTensorImpl());
  });
}

void GradientScale::after_backward(const std::vector<at::Tensor>& parameters, LossScale& scale) {
  origin_ = Origin::kBackward;
  carried_ = scale.value();
  marks_.clear();
  if (!scale.enabled()) return;
  marks_ = mark_gradients(parameters);
  if (!updates_in_one_pass(*optimizer_) && !marks_.empty())
    own_step_.watch(marks_.front().parameter());
}

void GradientScale::before_unscaling(LossScale& scale, bool is_mean) {
  // A scaler that is used alone meets an optimizer only after its first backward pass.
  if (arrived_ || (observed_.empty() && scale.in_use())) origin_ = Origin::kBackward;
  if (origin_ != Origin::kUnknown) carried_ = scale.value();
  was_mean_ = is_mean;
  own_step_.watch({});
}

void GradientScale::after_update(const std::vector<at::Tensor>& parameters) {
  arrived_ = false;
  if (origin_ == Origin::kUnknown) return;
  origin_ = Origin::kLeftOver;
  marks_ = mark_gradients(parameters);
}

void GradientScale::after_clearing() {
  forget_origin();
  arrived_ = false;
  const std::scoped_lock lock(mutex_);
  unscaled_.clear();
}

void GradientScale::forget_origin() {
  origin_ = Origin::kUnknown;
  carried_.reset();
  marks_.clear();
  own_step_.watch({});
}

void GradientScale::before_own_step(const torch::optim::Optimizer* stepping) {
  if (!carried_.defined() || is_capturing(carried_.device())) return;
  // A scaler may outlive its optimizer, whose address another then takes.
  const auto own = addresses_of(stepping ? all_parameters(*stepping) : std::vector<at::Tensor>());
  const auto is_scaled = [&](const GradientMark& mark) {
    return (stepping == nullptr || own.contains(mark.parameter().unsafeGetTensorImpl())) &&
           mark.unchanged() && mark.has_values();
  };
  if (std::ranges::none_of(marks_, is_scaled) || carried_.item<double>() == 1) return;
  object(
      "step: the wrapped optimizer's own step() was called, but the gradients are multiplied by "
      "the loss scale; call step() on ampengine's optimizer or scaler",
      uses_ && uses_->read);
}

void GradientScale::object(const std::string& text, bool may_be_right) {
  if (!may_be_right) throw std::logic_error(text);
  if (!std::exchange(warned_, true))
    log(LogLevel::kWarning, text + ". Ignore this if you have seen to the scale yourself");
}

}  // namespace ampengine::detail
