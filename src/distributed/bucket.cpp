#include "distributed/bucket.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mul.h>
#include <c10/core/GradMode.h>

#include <cmath>

namespace ampengine::distributed {
namespace {

constexpr const char* kAveraging = "averaging gradients";

/// to = from x factor, worked out in the wider of their types.
void scale_into(at::Tensor to, const at::Tensor& from, double factor) {
  if (factor == 1) {
    to.copy_(from);
  } else if (to.dtype() == from.dtype()) {
    at::mul_out(to, from, factor);
  } else if (c10::isReducedFloatingType(to.scalar_type())) {
    to.copy_(from.to(at::kFloat).mul(factor));
  } else {
    to.copy_(from).mul_(factor);
  }
}

}  // namespace

Bucket::Bucket(std::vector<at::Tensor> parameters, c10::ScalarType type,
               std::shared_ptr<Group> group)
    : parameters_(std::move(parameters)), group_(std::move(group)) {
  std::int64_t size = 0;
  for (const at::Tensor& parameter : parameters_) size += parameter.numel();
  flat_ = at::empty({size}, at::TensorOptions(type).device(parameters_.front().device()));
  std::int64_t offset = 0;
  for (const at::Tensor& parameter : parameters_) {
    const at::Tensor part =
        flat_.narrow(0, std::exchange(offset, offset + parameter.numel()), parameter.numel());
    views_.push_back(parameter.is_non_overlapping_and_dense()
                         ? part.as_strided(parameter.sizes(), parameter.strides())
                         : part.view(parameter.sizes()));
  }
}

void Bucket::send(double factor) {
  finish();
  const c10::NoGradGuard no_grad;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& grad = parameters_[i].grad();
    if (grad.defined()) {
      // A sparse gradient's repeated indices are added up in the bucket's type, not in 16 bits.
      scale_into(views_[i],
                 grad.layout() == at::kStrided ? grad : grad.to(flat_.scalar_type()).to_dense(),
                 factor);
    } else {
      views_[i].zero_();
    }
  }
  send_as_is();
  for (const at::Tensor& parameter : parameters_)
    sent_.push_back(std::make_unique<detail::WriteWatch>(parameter.grad()));
  sent_factor_ = factor;
}

void Bucket::send_as_is() {
  started_ = true;
  if (group_->size() > 1) pending_ = group_->all_reduce(flat_, ReduceOp::kSum, kAveraging);
}

bool Bucket::outdated(double factor) const {
  for (std::size_t i = 0; i < sent_.size(); ++i) {
    if (factor != sent_factor_ || sent_[i]->differs_from(parameters_[i].grad())) return true;
  }
  return false;
}

void Bucket::finish() {
  sent_.clear();
  started_ = false;
  pending_.wait();
}

void Bucket::spoil_unless_completed(std::size_t i) const {
  const at::Tensor failed = group_->all_completed(flat_.device(), kAveraging).logical_not();
  views_[i].as_strided({}, {}).masked_fill_(failed, NAN);
}

void Bucket::store(std::size_t i, double factor, bool wide) const {
  const c10::NoGradGuard no_grad;
  const at::Tensor& parameter = parameters_[i];
  const at::Tensor& sum = views_[i];
  const c10::ScalarType type = wide && c10::isReducedFloatingType(parameter.scalar_type())
                                   ? at::kFloat
                                   : parameter.scalar_type();
  at::Tensor& grad = parameter.mutable_grad();
  // Memory that others can see may be another parameter's gradient too.
  const bool reusable = grad.defined() && grad.layout() == at::kStrided &&
                        grad.scalar_type() == type && grad.strides() == sum.strides() &&
                        !grad.requires_grad() && grad.use_count() == 1 &&
                        grad.storage().use_count() == 1;
  if (!reusable) grad = at::empty_strided(sum.sizes(), sum.strides(), sum.options().dtype(type));
  scale_into(grad, sum, factor);
}

}  // namespace ampengine::distributed
