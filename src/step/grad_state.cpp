#include "step/grad_state.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>

#include "distributed/sparse_mean.h"
#include "kernels/decide.h"
#include "optim/param_groups.h"
#include "optim/param_tensors.h"
#include "runtime/devices.h"

namespace ampengine::detail {

GradState::GradState(ParamStore& params, std::int64_t length, bool is_wide)
    : params_(&params), length_(length), blend_{.widens = is_wide || length > 1} {}

double GradState::count(bool with_batch) const {
  if (weighted_.value_or(false)) return weight_;
  return static_cast<double>(batches_ - dropped_ + (with_batch ? 1 : 0));
}

void GradState::aim_at(double count, double weight) {
  aim_ = count;
  blend_.keep = held_ > 0 ? held_ / count : 1;
  blend_.share = weight / count;
  if (!captured_ || !blend_on_gpu_.defined()) return;
  blend_on_gpu_[0].fill_(blend_.keep);
  blend_on_gpu_[1].fill_(blend_.share);
}

void GradState::settle(double count) {
  if (count == 0) return;
  // Only the device knows whether a replay has added this batch.
  const bool asks_device =
      captured_ && blend_on_gpu_.defined() && !is_capturing(blend_on_gpu_.device());
  if (asks_device || (held_ > 0 && held_ != count)) {
    for (const at::Tensor& weight : params_->weights()) widen_gradient(weight);
    multiply_gradients(params_->weights(), asks_device
                                               ? blend_on_gpu_[0] * (aim_ / count)
                                               : at::scalar_tensor(held_ / count, at::kDouble));
    ++writes_;
  }
  held_ = count;
}

void GradState::zero(bool set_to_none) {
  if (is_open()) return undo_outside_passes();
  params_->optimizer().zero_grad(set_to_none);
  zeroed_at_ = ++writes_;
  phase_ = phase_ >= Phase::kUnscaled ? Phase::kDone : Phase::kIdle;
  clear_window();
}

void GradState::begin_backward(std::optional<double> weight) {
  if (phase_ == Phase::kClosed) reset();  // the last update threw
  if (weight == 0) return;
  if (weight) {
    // With no weight of its own so far, a rank may hold the other ranks' mean.
    if (weighted_.has_value() && weight_ == 0)
      params_->optimizer().zero_grad(/*set_to_none=*/false);
    held_ = weight_;
    aim_at(weight_ + *weight, *weight);
  }
  prepare_to_add();
}

void GradState::prepare_to_add() {
  const std::vector<at::Tensor>& weights = params_->weights();
  // A 16-bit gradient of zeros has nothing to lose, and a CUDA graph may point at it.
  const bool may_hold_sums =
      batch_has_pass_ || (zeroed_at_ != writes_ && capture_of_first_gpu(weights) == 0);
  for (const at::Tensor& weight : weights) {
    const at::Tensor& grad = weight.grad();  // its weight may have changed its type
    if (blend_.widens || may_hold_sums || (grad.defined() && grad.dtype() != weight.dtype()))
      widen_gradient(weight);
  }
  if (blend_.keep != 1) gather_gradients(weights, Access::kWrite, "backward");  // parts shared ones
}

Blend GradState::begin_pass(PassKind kind) {
  const std::vector<at::Tensor>& weights = params_->weights();
  if (kind > PassKind::kOwnScaler && is_open() && !before_outside_) {
    // It may be a GAN's generator that passes through its critic, for `zero_grad` to clear next.
    Backup& backup =
        before_outside_.emplace(Backup{{}, noted_.bytes().clone(), held_, batch_has_pass_});
    for (const at::Tensor& weight : weights)
      backup.gradients.emplace_back(weight,
                                    weight.grad().defined() ? weight.grad().clone() : at::Tensor());
  }
  if (before_outside_ && kind > PassKind::kOtherWrapper) before_outside_->may_be_own = true;
  const auto on_gpu = std::ranges::find_if(weights, &at::Tensor::is_cuda);
  if (on_gpu != weights.end()) {
    if (length_ > 1 && !blend_on_gpu_.defined()) {
      blend_on_gpu_ = allocate_bytes(2 * sizeof(double), on_gpu->device()).view(at::kDouble);
      blend_on_gpu_.fill_(1);  // as at a window's start, which is where a capture begins
    }
    captured_ = captured_ || is_capturing(on_gpu->device());
  }
  if (kind != PassKind::kOwnBackward) prepare_to_add();
  blend_.on_device = captured_ ? blend_on_gpu_ : at::Tensor();
  return blend_;
}

void GradState::end_pass(PassKind kind, const at::Tensor& overflowed) {
  ++writes_;
  batch_has_pass_ = true;
  if (kind <= PassKind::kOwnScaler) before_outside_.reset();
  if (kind == PassKind::kOwnScaler && phase_ == Phase::kIdle) phase_ = Phase::kBackward;
  held_ = aim_;
  blend_.keep = 1;
  if (blend_.on_device.defined()) blend_.on_device[0].fill_(1);
  if (!overflowed.defined()) return;
  if (overflowed.is_cuda() && noted_.device().is_cpu() &&
      backend_for(overflowed.device()) != nullptr)
    noted_.on(overflowed.device());
  noted_.bytes().view(at::kFloat).clamp_min_(overflowed.to(noted_.device()));
  may_have_noted_ = true;
}

void GradState::end_backward(std::optional<double> weight) {
  before_outside_.reset();
  weighted_ = weight.has_value();
  weight_ += weight.value_or(0);
  phase_ = Phase::kBackward;
}

void GradState::cancel_backward() {
  if (weighted_.value_or(false)) {
    aim_at(weight_ > 0 ? weight_ : 1, weight_ > 0 ? weight_ : 1);
  } else {
    aim_at(count(/*with_batch=*/true), 1);
  }
}

void GradState::drop(bool keeps_window) {
  params_->optimizer().zero_grad();
  ++writes_;
  const std::int64_t batches = keeps_window && is_open() ? batches_ : 0;
  const std::optional<bool> weighted = batches > 0 ? weighted_ : std::nullopt;
  clear_window();
  dropped_ = batches_ = batches;
  weighted_ = weighted;
  if (batches == 0) phase_ = Phase::kIdle;
}

void GradState::undo_outside_passes() {
  if (!before_outside_) return;
  const c10::NoGradGuard no_grad;
  for (const auto& [weight, earlier] : before_outside_->gradients) {
    at::Tensor& grad = weight.mutable_grad();
    const bool in_place = earlier.defined() && grad.defined() && earlier.layout() == at::kStrided &&
                          earlier.options().type_equal(grad.options());
    grad = in_place ? grad.copy_(earlier) : earlier;  // a CUDA graph may point at it
  }
  noted_.bytes().copy_(before_outside_->noted, /*non_blocking=*/noted_.device().is_cuda());
  held_ = before_outside_->held;
  batch_has_pass_ = before_outside_->batch_has_pass;
  before_outside_.reset();
  aim_at(aim_, blend_.share * aim_);
  ++writes_;
}

void GradState::end_batch() {
  const double batches = count(/*with_batch=*/true);
  settle(batches);
  ++batches_;
  if (!weighted_.value_or(false)) aim_at(batches + 1, 1);
  batch_has_pass_ = false;
  before_outside_.reset();
  phase_ = Phase::kIdle;
}

double GradState::close(bool with_batch) {
  if (phase_ >= Phase::kClosed) return held_;
  if (!with_batch) undo_outside_passes();
  // A rank with no batch left must not add its last update's gradients.
  if (!with_batch && !is_started()) params_->optimizer().zero_grad();
  settle(count(with_batch));
  before_outside_.reset();
  phase_ = Phase::kClosed;
  return held_ = count(with_batch);
}

void GradState::after_unscaling() {
  may_have_noted_ = true;
  phase_ = Phase::kUnscaled;
}

void GradState::after_failed_update() {
  if (phase_ == Phase::kUnscaled) phase_ = Phase::kFailed;
}

void GradState::after_update() {
  phase_ = Phase::kDone;
  ++writes_;
  clear_window();
}

void GradState::reset() {
  if (phase_ != Phase::kDone) clear_window();
  phase_ = Phase::kIdle;
}

void GradState::clear_window() {
  batches_ = dropped_ = 0;
  weight_ = held_ = 0;
  weighted_.reset();
  batch_has_pass_ = false;
  before_outside_.reset();
  aim_at(1, 1);
  if (may_have_noted()) noted_.bytes().zero_();
  may_have_noted_ = false;
}

// In a saved window, grad x unit / scale is the sum over its batches or tokens. Here `.grad` is
// saved as it is, and `unit` or `scale` says that it is their mean.
void GradState::save(Copy copy, StateDict& to) const {
  if (batches_ == 0) return;
  const bool weighted = weighted_.value_or(false);
  to.scalars["window.batches"] = static_cast<double>(batches_);
  to.scalars["window.scale"] = weighted ? 1 : 1 / std::max(count(/*with_batch=*/false), 1.0);
  if (dropped_ > 0) to.scalars["window.dropped"] = static_cast<double>(dropped_);
  if (!weighted_) to.scalars["window.no_backward"] = 1;
  if (weighted) to.scalars["window.weight"] = to.scalars["window.unit"] = weight_;
  const at::Tensor& noted = before_outside_ ? before_outside_->noted : noted_.bytes();
  if (may_have_noted() && Readback(noted).get<float>() > 0) to.scalars["window.overflowed"] = 1;
  for (std::size_t i = 0; i < params_->weights().size(); ++i) {
    const at::Tensor& weight = params_->weights()[i];
    const bool has_backup = before_outside_ && i < before_outside_->gradients.size() &&
                            before_outside_->gradients[i].first.is_same(weight);
    const at::Tensor& grad = has_backup ? before_outside_->gradients[i].second : weight.grad();
    if (!grad.defined()) continue;
    if (grad.is_sparse()) {
      to.scalars[joined("window.sparse_dims.", i)] = static_cast<double>(grad.sparse_dim());
      to.tensors[joined("window.rows.", i)] =
          saved_form(distributed::rows_with_gradient(weight, grad, grad.sparse_dim()), copy);
    }
    to.tensors[joined("window.grad.", i)] = saved_form(grad.to_dense(), copy);
  }
}

Commit GradState::prepare_load(StateReader& from) {
  if (!from.has_prefix("window.")) {
    return [this] {
      if (is_started()) drop(/*keeps_window=*/false);
      reset();
    };
  }
  std::int64_t batches = 0;
  std::int64_t dropped = 0;
  double scale = 0;
  double weight = 0;
  double unit = 1;
  bool overflowed = false;
  bool no_backward = false;
  const bool weighted = from.has_prefix("window.weight");
  from.read("window.batches", batches);
  from.read("window.scale", scale);
  if (from.has_scalar("window.dropped")) from.read("window.dropped", dropped);
  if (from.has_scalar("window.overflowed")) from.read("window.overflowed", overflowed);
  if (from.has_scalar("window.no_backward")) from.read("window.no_backward", no_backward);
  if (weighted) {
    from.read("window.weight", weight);
    from.read("window.unit", unit);
  }
  require(batches > 0 && batches < INT32_MAX && dropped <= batches && scale > 0 &&
              std::isfinite(scale + weight + unit) && (!weighted || (unit > 0) == (weight > 0)),
          from.call(), ": the accumulation window's counts are out of range");
  const double count = weighted ? weight : static_cast<double>(batches - dropped);
  const double to_mean = count > 0 ? unit / count / scale : 0;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : params_->weights()) {
    const std::string name = joined("window.grad.", gradients.size());
    const std::string sparse_name = joined("window.sparse_dims.", gradients.size());
    at::Tensor& grad = gradients.emplace_back();
    if (!from.has_tensor(name)) continue;
    grad = from.copy_for(name, parameter, wide_type(parameter));
    if (to_mean != 1) grad = grad.mul(to_mean);
    if (!from.has_scalar(sparse_name)) continue;
    std::int64_t dims = 0;
    from.read(sparse_name, dims);
    require(dims >= 1 && dims <= grad.dim(), from.call(), ": \"", sparse_name, "\" is ", dims,
            "; it must be from 1 to ", grad.dim());
    // A row that was looked up counts for `sparse_adam`, even if its gradient is zero.
    const std::string rows = joined("window.rows.", gradients.size() - 1);
    const at::IntArrayRef sizes = grad.sizes().slice(0, static_cast<std::size_t>(dims));
    grad = from.has_tensor(rows) ? distributed::as_sparse(
                                       grad, from.exactly(rows, at::kByte, sizes).to(grad.device()))
                                 : grad.to_sparse(dims);
  }
  return [=, this] {
    reset();
    for (std::size_t i = 0; i < gradients.size(); ++i)
      params_->weights()[i].mutable_grad() = gradients[i];
    ++writes_;
    batches_ = batches;
    dropped_ = dropped;
    weight_ = weight;
    held_ = count;
    if (weighted || (!no_backward && std::ranges::any_of(gradients, &at::Tensor::defined)))
      weighted_ = weighted;
    cancel_backward();
    if (overflowed) noted_.write(kernels::kNoted);
    may_have_noted_ = overflowed;
  };
}

}  // namespace ampengine::detail
