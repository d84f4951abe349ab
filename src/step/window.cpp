#include "step/window.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>

#include "optim/masters.h"
#include "optim/param_groups.h"
#include "optim/param_tensors.h"

namespace ampengine::detail {
namespace {

std::string gradient_name(std::size_t index) { return joined("window.grad.", index); }
std::string sparse_name(std::size_t index) { return joined("window.sparse_dims.", index); }

bool has_gradient(const at::Tensor& parameter) { return parameter.grad().defined(); }

}  // namespace

double Window::unit_for(double weight) {
  return weight > 0 ? std::exp2(std::ceil(std::log2(weight))) : 0;
}

void Window::join_capture(std::uint64_t capture, bool with_weight, const char* call) {
  require<std::logic_error>(
      capture == 0 || !with_weight || (length_ == 1 && !started()), call,
      ": a CUDA graph would replay with this weight whatever the batch; multiply the loss by a "
      "tensor instead, or leave the weight out");
  if (batches_ == 0 && !weighted_.value_or(false)) capture_ = capture;
  require<std::logic_error>(
      capture == capture_ || (length_ == 1 && !weighted_.value_or(false)), call,
      ": a CUDA graph holds only some of the calls of one accumulated or weighted update, and "
      "its replays would not be counted; capture all of them together, or none");
}

double Window::begin_backward(std::optional<double> weight) {
  const double value = weight.value_or(1);
  require(value == 0 || (value >= 0x1p-50 && value <= 0x1p50), "backward: the weight is ", value,
          "; it must be the count that the loss is the mean of: 0, or from 2^-50 to 2^50");
  require<std::logic_error>(weighted_.value_or(weight.has_value()) == weight.has_value(),
                            "backward: called both with and without a weight for one update; give "
                            "a weight to every call or to none");
  require<std::logic_error>(
      !open() || !was_cleared(),
      "backward: gradients were cleared in the middle of an accumulation "
      "window; call zero_grad() on ampengine's optimizer, which waits for the "
      "window's end, not on the model or the wrapped optimizer");
  if (length_ > 1 && started()) widen_gradients(all_parameters(*optimizer_));
  if (!weight || value == 0) return value;
  if (value > unit_) {
    const double unit = unit_for(value);
    if (unit_ > 0)
      multiply_gradients(all_parameters(*optimizer_), at::scalar_tensor(unit_ / unit, at::kDouble));
    unit_ = unit;
  }
  return value / unit_;
}

void Window::end_backward(std::optional<double> weight) {
  weighted_ = weight.has_value();
  weight_ += weight.value_or(0);
  marks_ = mark_gradients(with_gradients_);
}

void Window::undo_backward() {
  if (weight_ == 0) unit_ = 0;
}

void Window::drop_gradients() {
  dropped_ = batches_;
  weight_ = unit_ = 0;
  with_gradients_.clear();
  marks_.clear();
}

bool Window::was_cleared() const {
  if (!std::ranges::all_of(with_gradients_, has_gradient)) return true;
  // Zeroed in place. The values are read only if something has written to every gradient.
  return !marks_.empty() && capture_ == 0 &&
         std::ranges::all_of(
             marks_,
             [](const GradientMark& mark) { return mark.same_tensor() && !mark.unchanged(); }) &&
         std::ranges::none_of(marks_, &GradientMark::has_values);
}

void Window::end_batch() {
  with_gradients_ = all_parameters(*optimizer_);
  widen_gradients(with_gradients_);
  std::erase_if(with_gradients_, std::not_fn(has_gradient));
  marks_ = mark_gradients(with_gradients_);
  ++batches_;
}

double Window::close(bool with_batch) {
  closed_ = true;
  if (weighted_.value_or(false)) return weight_ > 0 ? weight_ / unit_ : 0;
  return static_cast<double>(batches_ - dropped_ + (with_batch ? 1 : 0));
}

void Window::clear() { *this = Window(*optimizer_, length_); }

void Window::save(double scale, Copy copy, StateDict& to) const {
  if (batches_ == 0) return;
  to.scalars["window.batches"] = static_cast<double>(batches_);
  to.scalars["window.scale"] = scale;
  if (dropped_ > 0) to.scalars["window.dropped"] = static_cast<double>(dropped_);
  if (weighted_.value_or(false)) {
    to.scalars["window.weight"] = weight_;
    to.scalars["window.unit"] = unit_;
  }
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& grad = parameters[i].grad();
    if (!grad.defined()) continue;
    if (grad.is_sparse()) to.scalars[sparse_name(i)] = static_cast<double>(grad.sparse_dim());
    to.tensors[gradient_name(i)] = saved_form(grad.to_dense(), copy);
  }
}

Window::Saved Window::read(double scale, StateReader& from) const {
  Saved saved;
  if (!from.has_prefix("window.")) return saved;
  double saved_scale = 0;
  from.read("window.batches", saved.batches);
  from.read("window.scale", saved_scale);
  if (from.has_scalar("window.dropped")) from.read("window.dropped", saved.dropped);
  if (from.has_prefix("window.weight")) {
    saved.weighted = true;
    from.read("window.weight", saved.weight);
    from.read("window.unit", saved.unit);
  }
  require(saved.batches > 0 && saved.batches < INT32_MAX && saved.dropped <= saved.batches &&
              saved_scale > 0 && std::isfinite(saved_scale + saved.weight + saved.unit) &&
              (saved.unit > 0) == (saved.weight > 0),
          from.call(), ": the accumulation window's counts are out of range");
  for (const at::Tensor& parameter : all_parameters(*optimizer_)) {
    const std::size_t index = saved.gradients.size();
    at::Tensor& grad = saved.gradients.emplace_back();
    if (!from.has_tensor(gradient_name(index))) continue;
    grad = from.copy_for(gradient_name(index), parameter, wide_type(parameter));
    if (scale != saved_scale) grad.mul_(scale / saved_scale);
    if (!from.has_scalar(sparse_name(index))) continue;
    std::int64_t dims = 0;
    from.read(sparse_name(index), dims);
    require(dims >= 1 && dims <= grad.dim(), from.call(), ": \"", sparse_name(index), "\" is ",
            dims, "; it must be from 1 to ", grad.dim());
    grad = grad.to_sparse(dims);
  }
  return saved;
}

void Window::restore(const Saved& saved) {
  if (started() || saved.batches > 0) optimizer_->zero_grad();
  clear();
  if (saved.batches == 0) return;
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].mutable_grad() = saved.gradients[i];
  }
  end_batch();
  batches_ = saved.batches;
  dropped_ = saved.dropped;
  weight_ = saved.weight;
  unit_ = saved.unit;
  if (saved.weighted || !with_gradients_.empty()) weighted_ = saved.weighted;
}

}  // namespace ampengine::detail
